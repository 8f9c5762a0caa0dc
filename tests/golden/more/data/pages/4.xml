<page n="4">
  <line>바람 ledger kettle amber slow façade amber</line>
</page>
