"""Labels in scripts that matplotlib's default font lacks."""

import io

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import tvlt_fast

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as matplotlib gives for a missing glyph


def write_font(path, characters):
    """Each character is a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "triangle"])
    builder.setupCharacterMap({ord(character): "triangle" for character in characters})
    builder.setupGlyf(dict.fromkeys([".notdef", "triangle"], pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "triangle"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def test_an_installed_font_draws_its_labels_and_the_others_get_numbers(tmp_path, monkeypatch, caplog):
    (tmp_path / "damaged.ttf").write_text("no font")
    installed = [str(tmp_path / "damaged.ttf"), write_font(tmp_path / "triangles.ttf", "猫ねこ")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    top = [{"label": label, "probability": 0.3} for label in ("cat 猫", "ねこ", "狗")]
    figure = tvlt_fast.draw_timeline([{"file": "caf\udce9.mp4", "start": 0.0, "end": 2.0, "top": top}])
    figure.savefig(io.BytesIO())
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["cat 猫", "ねこ", "#1"]
    assert "numbers: #1 is 狗. Install" in caplog.text
