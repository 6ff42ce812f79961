import click

from ..models.tvlt import Tvlt
from ..models.weights.export import FORMATS, export


@click.command("export")
@click.argument("weights")
@click.option("--format", "kind", type=click.Choice(FORMATS), required=True)
@click.option("--out", required=True, metavar="PATH", help="a new .onnx or .ckpt file, or a folder for hugging-face")
def command(weights: str, kind: str, out: str) -> None:
    """Write TVLT's WEIGHTS for ONNX Runtime, for the authors' code or for transformers 4.57."""
    export(Tvlt.from_pretrained(weights), out, kind)
