"""A real shell runs the lines that activate an export."""

import subprocess
from pathlib import Path

from support.backend_sessions import session_of, tunable

from rocmtune.core.backends.tunableop import files
from rocmtune.core.reports import export_formats


def test_tunableop_gets_only_confirmed_wins_and_pins_on_top_of_the_file_in_use():
    kept = "GemmTunableOp_Half_TN,tn_1_2_3_ld_3_3_1,Default,0.5"
    Path("old0.csv").write_text(f"Validator,PT_VERSION,2.11.0\n{kept}\n")
    outcomes = ["faster", "tie", "inconclusive", None, "slower"]
    writer = session_of(
        "tunableop",
        "tunableop",
        *(tunable(m, o, "old0.csv") for m, o in enumerate(outcomes, start=1)),
    )
    writer.session.trials[10].pinned = True
    written = export_formats.write(writer.session, "tunableop", Path("it's $HOME/r.csv"))

    script = "\n".join([*written.activation, 'echo "$PYTORCH_TUNABLEOP_FILENAME"'])
    path = Path(subprocess.check_output(["bash", "-c", script], text=True).strip())
    assert files.file_of_gpu(path, 7).read_text().splitlines() == [
        "Validator,PT_VERSION,2.11.0",
        "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-",
        "GemmTunableOp_BFloat16_TN,tn_64_5_128_ld_128_128_64,Gemm_Hipblaslt_5,0.01",
        "GemmTunableOp_BFloat16_TN,tn_64_1_128_ld_128_128_64,Gemm_Hipblaslt_1,0.01",
        kept,
    ]
    assert "export PYTORCH_TUNABLEOP_TUNING=0" in written.activation
