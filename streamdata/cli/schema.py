from streamdata.cli.arguments import AsJson
from streamdata.cli.output import show_json


def schema(as_json: AsJson = True) -> None:
    """Print the JSON Schema of a config, for editors.

    \b
    Examples:
      streamdata schema > streamdata.schema.json
    """
    from streamdata.config.schema import json_schema

    show_json(json_schema())
