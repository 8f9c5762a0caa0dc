<page n="2">
  <line>kettle seven 바람 slow seven under kettle slow</line>
</page>
