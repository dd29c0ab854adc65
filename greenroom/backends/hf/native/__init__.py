"""CPU kernels in C.

`library` builds and loads them. The wrappers of `decoder.c` are in `attention` and `layers`, and
check every tensor before C sees it. `team.h` shares the work among threads, for encoders too.
"""

from pathlib import Path

from greenroom.backends.hf.native.library import KernelLibrary

DECODER_KERNELS = KernelLibrary(
    Path(__file__).with_name("decoder.c"),
    {
        "linear": "ppipi",
        "pack_weights": "piippi",
        "read_rows": "ppip",
        "llama_scratch_bytes": "piip",
        "llama_project": "pppi",
        "llama_finish": "pppip",
        "llama_mlp": "pppip",
        "add_adapters": "pipipii",
        "llama_decode": "pp",
        "attend": "ppppipipiipiiiddpi",
    },
)
