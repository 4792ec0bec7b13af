from bonsai.device.kernel_sets import candidates
from bonsai.device.profile import profile_kernels
from bonsai.device.step import Span
from tests.device.support import DEVICE, forward_of


def test_the_x86_sets_give_all_products_a_floor(model_of):
    span = Span([1, 2, 3], 0, 0, [0], 1, True)
    for kernels, obstacle in candidates(DEVICE, "auto"):
        if not obstacle:
            forward = forward_of(model_of(), kernels.name)
            forward.step([span])
            spent = profile_kernels(forward.stages, span)
            counted = {name for name, each in spent.items() if each.products}
            floored = {name for name, each in spent.items() if each.products_floor_ms}
            assert {"attend", "recur", "product: down"} <= counted
            assert floored == (counted if "X86" in kernels.macros else set())
