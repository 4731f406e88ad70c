"""Run under a GPU driver's shim: loads and submits programs, and prints the figures as JSON.

Arguments are `cases`, or a benchmark network and a precision, as in `resnet50:f16`. Cases are
compiled for what the driver states, and networks for the profile, which has a real chip's cores.
"""

import json
import sys

import numpy as np

import iree_spv
from iree_spv.runtime.statistics import compile_shader
from tests.support import cases


def programs(request, device):
    if request == "cases":
        for name in cases.NAMES:
            path, inputs, _ = cases.load(name)
            yield name, iree_spv.compile(path, device=device, cache=False), inputs
    else:
        from tools.bench.networks import NETWORKS

        name, precision = request.split(":")
        network, target = NETWORKS[name], device.target.name
        options = {"device": device, "target": target, "precision": precision, "cache": False}
        image = np.zeros((1, network.channels, *network.size), np.float32)
        yield request, iree_spv.compile(network.build(), **options), [image]


def main(requests):
    device, kernels = iree_spv.open_device(), {}
    for request in requests:
        for name, program, inputs in programs(request, device):
            with program:
                program(*inputs)
                for dispatch in {it.shader: it for it in program.dispatches}.values():
                    it = compile_shader(device, dispatch)
                    kernels[f"{name} {dispatch.name}"] = (it.registers, it.occupancy, it.spills)
    print(json.dumps({"target": device.target.name, "kernels": kernels}))


if __name__ == "__main__":
    main(sys.argv[1:])
