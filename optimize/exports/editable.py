"""An experience as YAML, which a person can edit and which loads back."""

from pathlib import Path
from typing import Any

import yaml

from evaluate.data.tables import read_text
from evaluate.errors import UserError

_HEADER = """\
# A Visual-O1 experience. Edit the lessons, the prompts or the examples, and score it beside the original:
#     visual-o1 evaluate experience=[experience.json,THIS_FILE] data.path=rows.csv
# {instruction} stands for the user's words, and {instruction?} ends them in a question mark.
# A lesson applies to a request with a word of its `when`, or always. Under `way: rule`, its `wording` or `replacement`
# rewrites that request, and its `text` is sent only if it has neither. Under any other way, the `text` is sent.
"""
_LONG = 20


class _Readable(yaml.SafeDumper):
    def represent_data(self, data: Any) -> Any:
        """Prompts stand as they are sent, and the classifier's weights take few lines."""
        if isinstance(data, str) and ("\n" in data or "{" in data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="|")
        node = super().represent_data(data)
        if isinstance(node, yaml.MappingNode) and len(data) > _LONG:
            node.flow_style = True
        if isinstance(node, yaml.SequenceNode) and all(isinstance(one, str) and len(one) < _LONG for one in data):
            node.flow_style = True
        return node


def as_yaml(content: dict[str, Any]) -> str:
    return _HEADER + yaml.dump(content, Dumper=_Readable, sort_keys=False, allow_unicode=True, width=120)


def read_yaml(file: Path) -> Any:
    try:
        return yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "in").split())
        raise UserError(
            f"{file} is not valid YAML ({cause:.300}). Mind the indentation, and quote a text with ': '."
        ) from None
