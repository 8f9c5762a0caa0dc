<page n="0">
  <line>seven harbour window</line>
</page>
