"""Lightning on streams."""

from streamdata.integrations.lightning.data_module import StreamDataModule

__all__ = ["StreamDataModule"]
