"""Imports run one way, private torch names stay in one place, and the light entry points light."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cwt_ext

PACKAGE = Path(cwt_ext.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}

# What each part may import, besides itself and the standard library. A part is a module, or a
# package less the parts within it. A name that starts with a dot is a part; others are libraries.
ALLOWED = {
    ".": "._after_import ._pickle_names .nn .onnx",
    "._after_import": "",
    "._json_types": "",
    "._pickle_names": "",
    "._torch_compat": "torch",
    ".backends": "._torch_compat _cpu torch",
    ".cli": """
        . .backends .errors .forecast .forecast.data .forecast.files .forecast.pipeline
        .forecast.report .forecast.studies .forecast.training .tables pandas rich torch typer
    """,
    ".errors": "",
    ".forecast": """
        ._json_types .errors .forecast.data .forecast.evaluation .forecast.files .forecast.models
        .forecast.settings .forecast.training .tables numpy pandas safetensors torch
    """,
    ".forecast.data": ".errors .forecast.settings .tables numpy pandas torch",
    ".forecast.evaluation": ".errors .forecast.data .forecast.models .tables numpy pandas torch",
    ".forecast.files": ".errors filelock",
    ".forecast.models": """
        .backends .errors .forecast.data .forecast.settings .forecast.training .nn numpy torch
    """,
    ".forecast.pipeline": """
        .errors .forecast .forecast.evaluation .forecast.files .forecast.report .forecast.training
        .tables pandas
    """,
    ".forecast.report": ".errors .forecast .forecast.evaluation .tables jinja2 numpy pandas",
    ".forecast.settings": ".errors torch",
    ".forecast.studies": """
        . .errors .forecast .forecast.data .forecast.evaluation .forecast.files .forecast.models
        .forecast.report .forecast.settings .forecast.training .nn .tables matplotlib numpy pandas
        torch
    """,
    ".forecast.training": """
        . .errors .forecast.files .forecast.settings .tables numpy safetensors torch
    """,
    ".nn": "._torch_compat .backends .ops torch",
    ".onnx": "._torch_compat .backends .nn .ops onnxscript torch",
    ".ops": "._torch_compat .backends torch",
    ".tables": """
        ._json_types .errors .tables.cells .tables.draft .tables.grid .tables.io .tables.spec
        .tables.steps .tables.times .tables.values numpy pandas
    """,
    ".tables.cells": ".errors numpy pandas pyarrow",
    ".tables.draft": ".errors .tables.cells .tables.spec numpy pandas",
    ".tables.grid": """
        .errors .tables.cells .tables.draft .tables.spec .tables.steps .tables.values numpy pandas
        pyarrow
    """,
    ".tables.io": """
        .errors .tables.cells .tables.draft .tables.spec .tables.spelling .tables.values chardet
        numpy pandas pyarrow python_calamine
    """,
    ".tables.spec": "._json_types .errors .tables.steps",
    ".tables.spelling": "",
    ".tables.steps": ".errors numpy pandas",
    ".tables.times": """
        .errors .tables.cells .tables.draft .tables.spec .tables.spelling .tables.steps
        .tables.values numpy pandas pyarrow
    """,
    ".tables.values": """
        .errors .tables.cells .tables.draft .tables.spec .tables.spelling .tables.steps numpy pandas
        pyarrow
    """,
}


def part_of(module):
    while (part := module.removeprefix("cwt_ext") or ".") not in ALLOWED:
        assert module != "cwt_ext" and module.count(".") > 1, f"{module} is in no part"
        module = module.rpartition(".")[0]
    return part


def imports(module):
    """The package's modules and the libraries that `module` imports, anywhere in its text."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith("cwt_ext") and name != "cwt_ext._cpu":
                    yield name if name in MODULES else name.rpartition(".")[0]
                elif (library := name.split(".")[0]) not in sys.stdlib_module_names:
                    yield "_cpu" if library == "cwt_ext" else library


def test_each_part_imports_what_it_is_allowed_and_is_allowed_no_more():
    found = {part: set() for part in ALLOWED}
    for module in MODULES:
        found[part_of(module)] |= {part_of(n) if n in MODULES else n for n in imports(module)}
    assert {part: names - {part} for part, names in found.items()} == {
        part: set(names.split()) for part, names in ALLOWED.items()
    }


def test_no_parts_or_modules_import_one_another_in_a_circle():
    for graph in (
        {module: {*imports(module)} for module in MODULES},
        {part: names.split() for part, names in ALLOWED.items()},
    ):
        graphlib.TopologicalSorter(graph).prepare()


def test_torchs_private_names_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]|debug_unwrap")
    users = [name for name, path in MODULES.items() if private.search(path.read_text("utf-8"))]
    assert users == ["cwt_ext._torch_compat"]


def printed_by(code):
    return subprocess.check_output([sys.executable, "-P", "-c", code], text=True)


@pytest.mark.slow
def test_using_a_layer_loads_nothing_heavier_than_torch():
    code = """
import sys, torch, cwt_ext
for layer in (cwt_ext.CWTLSTM(2, 3), cwt_ext.accelerate(torch.nn.GRU(2, 3))):
    layer(torch.ones(4, 2))[0].sum().backward()
print({'pandas', 'matplotlib', 'onnx', 'typer', 'torch._dynamo'} & {*sys.modules})
"""
    assert printed_by(code) == "set()\n"


@pytest.mark.slow
def test_a_fault_of_ours_does_not_fail_the_import_of_torch():
    code = "import sys, cwt_ext; sys.modules['cwt_ext.ops'] = None; import torch; print('loaded')"
    assert printed_by(code) == "loaded\n"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["backends.cuda", "ops.library", "nn", "onnx"])
def test_the_operators_are_registered_whichever_module_loads_torch(first):
    code = f"import cwt_ext.{first}, sys; print('cwt_ext.nn.state' in sys.modules)"
    assert printed_by(code) == "True\n"
