"""The example notebook, in a real kernel on loopback."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import kit

NOTEBOOK = Path(__file__).parents[1] / "examples" / "adapt.ipynb"
INTERRUPTED = """
import os, signal
again = pretrain.load_settings("runs/notebook/config.yaml", save="runs/interrupted")
try:
    interrupt = lambda line: line["step"] == 2 and os.kill(os.getpid(), signal.SIGINT)
    pretrain.train(again, on_log=interrupt)
except pretrain.Stopped as stopped:
    print(stopped)
pretrain.train(again)
"""


@pytest.mark.slow
def test_the_notebook_runs_and_an_interrupt_saves(tiny, tmp_path, monkeypatch):
    start = kit.train(tmp_path / "start", **tiny, train_tokens=4 * kit.STEP) / "model"
    notebook = nbformat.read(NOTEBOOK, 4)
    choices = next(cell for cell in notebook.cells if cell.cell_type == "code")
    choices.source += f"\nMODEL, TEXT, TOKENS = {str(start)!r}, {tiny['train_data']!r}, 16 * 1024"
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert (
        "step 16: held-out MLM loss" in text
        and "better" in text.lower()
        and "Stopped by SIGINT" in text
    )
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "%|" in text or any(
        "widget" in kind for output in outputs for kind in output.get("data", {})
    )
    assert kit.metrics(tmp_path / "runs/notebook-place")[-1]["metrics"]["place"]["metric"] == "mae"
    kit.assert_same_run(tmp_path / "runs/interrupted", tmp_path / "runs/notebook")
