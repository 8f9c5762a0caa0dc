<page n="1">
  <line>harbour under kettle</line>
</page>
