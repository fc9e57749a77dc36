"""Counts the bytes that naive, online and fused softmax move through GPU memory.

It needs PyTorch and Nsight Compute's `ncu`, under which it runs itself.
"""

import csv
import subprocess
import sys
from collections import defaultdict

import torch

import softfuse as sf
from softfuse.bench.operations import OPERATIONS

BYTES = 2**29
METRICS = ["dram__bytes_read.sum", "dram__bytes_write.sum"]
WAYS = {
    "naive": (4096, lambda x: OPERATIONS["softmax"].steps(x, style="naive")),
    "online": (2**24, sf.softmax),
    "fused_short": (197, sf.softmax),
    "fused_block": (4096, sf.softmax),
    "fused_cluster": (50_257, sf.softmax),
    "fused_cooperative": (2**21, sf.softmax),
}


def run_each_way() -> None:
    values = torch.randn(BYTES // 2, dtype=torch.bfloat16, device="cuda")
    for name, (length, softmax) in WAYS.items():
        with torch.cuda.nvtx.range(name):
            softmax(values[: len(values) // length * length].view(-1, length))
    torch.cuda.synchronize()


def main() -> None:
    command = ["ncu", "--csv", "--print-units=base", "--clock-control=none", "--nvtx"]
    command += [f"--metrics={','.join(METRICS)}", sys.executable, __file__, "--profiled"]
    lines = subprocess.check_output(command, text=True).splitlines()
    moved = defaultdict(float)
    for record in csv.DictReader(line for line in lines if line.startswith('"')):
        ranges = "".join(value for key, value in record.items() if "Push/Pop" in key)
        for name in (name for name in WAYS if name in ranges):
            moved[name, record["Metric Name"]] += float(record["Metric Value"].replace(",", ""))
    print(f"bfloat16, in multiples of the array's {BYTES // 2**20} MiB")
    for name, (length, _) in WAYS.items():
        read, written = (moved[name, metric] / BYTES for metric in METRICS)
        print(f"{name:18} rows of {length:>10,}: read {read:.3f}, written {written:.3f}")


if __name__ == "__main__":
    run_each_way() if "--profiled" in sys.argv else main()
