"""The cases. `catalog` names them."""
