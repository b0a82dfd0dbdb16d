"""Lists the files that make a folder on `PYTHONPATH` a package with the plug-in's entry points."""

from pathlib import Path

NAME = "rocmtune_plug_in"
"""This is the name of the copied package, and of its entry points."""
ALLOW_LISTS = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS"}
"""If a framework's variable is set, it loads only the plug-ins that the variable names."""
_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}


def texts_in(folder: Path, *, with_live_changes: bool) -> dict[Path, str]:
    """Returns the text of each file, by its path in that folder."""
    here, metadata = Path(__file__).parent, folder / f"{NAME}-1.dist-info"
    sources = sorted(here.rglob("*.py") if with_live_changes else here.glob("*.py"))
    texts = {
        folder / NAME / source.relative_to(here): source.read_text()
        for source in sources
        if source.name != Path(__file__).name
    }
    texts[metadata / "METADATA"] = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 1\n"
    texts[metadata / "entry_points.txt"] = "".join(
        f"[{group}]\n{NAME} = {NAME}:{framework}\n" for framework, group in _GROUPS.items()
    )
    return texts


def allowing(allowed: str) -> str:
    """Returns an allow list that also has this plug-in."""
    return ",".join(dict.fromkeys(filter(None, [*allowed.split(","), NAME])))
