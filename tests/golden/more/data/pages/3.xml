<page n="3">
  <line>slow paper 돌담 window amber window moss window paper moss</line>
</page>
