"""Writes an AST as text that parses to the same AST."""

from flowgraph.syntax.ast import Arm, Block, Body, Chain, Expression, Group, Name, Pass, Word
from flowgraph.syntax.names import is_plain


def format_flow(body: Body) -> str:
    """The flow's text, a statement a line."""
    return "\n".join(map(_expression, body.statements))


def format_head(block: Block) -> str:
    """A block without its label and bodies: `each(lister.files, max=10)`."""
    inside = [*map(_word, block.arguments), *(f"{option.name}={_word(option.value)}" for option in block.options)]
    return block.kind if not inside and (block.body or block.arms) else f"{block.kind}({', '.join(inside)})"


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _name(name: str) -> str:
    return name if is_plain(name) and name not in ("pass", "else") else _quote(name)


def _word(word: Word) -> str:
    return _quote(word.text) if word.quoted or not is_plain(word.text) else word.text


def _braces(body: Body) -> str:
    return "{ " + "; ".join(map(_expression, body.statements)) + " }"


def _arm(arm: Arm) -> str:
    steps = _expression(arm.body.statements[0]) if len(arm.body.statements) == 1 else _braces(arm.body)
    return f"{', '.join(map(_word, arm.keys))} => {steps}"


def _expression(expression: Expression) -> str:
    match expression:
        case Chain(parts):
            return " -> ".join(f"({_expression(p)})" if isinstance(p, Chain) else _expression(p) for p in parts)
        case Group(parts):
            return ", ".join(f"({_expression(p)})" if isinstance(p, Chain | Group) else _expression(p) for p in parts)
        case Name(name):
            text = _name(name)
        case Pass():
            text = "pass"
        case Block():
            text = format_head(expression)
            text += " " + _braces(expression.body) if expression.body else ""
            text += " { " + "; ".join(map(_arm, expression.arms)) + " }" if expression.arms else ""
            text += " else " + _braces(expression.fallback) if expression.fallback else ""
    return text if expression.label is None else f"{_name(expression.label)}: {text}"
