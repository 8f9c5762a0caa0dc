"""The stage protocol and what it stands on. Read `stage`, `cursor`, `lane` and `chunks` first."""
