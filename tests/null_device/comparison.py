"""Sets a decode step of the policy beside that of stock vLLM, whose sequences fill its context."""

from dataclasses import dataclass

from null_device.trace import Attention, Launch, Step
from null_device.workload import COMPARED_CASES


@dataclass(frozen=True)
class LayerComparison:
    stock: Attention
    policy: Attention

    @property
    def stock_kernel(self) -> Launch:
        return _scoring_launch(self.stock)

    @property
    def policy_kernel(self) -> Launch:
        return _scoring_launch(self.policy)

    @property
    def added_launches(self):
        return len(self.policy.launches) - len(self.stock.launches)


@dataclass(frozen=True)
class StepComparison:
    case: str
    stock: Step
    policy: Step

    @property
    def layers(self):
        return [
            LayerComparison(*pair) for pair in zip(self.stock.attention, self.policy.attention, strict=True)
        ]

    @property
    def added_by_a_whole_layer(self):
        """From the end of one layer's attention to the end of the next, so with RoPE and all else."""
        stock, policy = (step.attention[1].end - step.attention[0].end for step in (self.stock, self.policy))
        return policy - stock

    @property
    def added_outside_attention(self):
        added = len(self.policy.launches) - len(self.stock.launches)
        return added - sum(layer.added_launches for layer in self.layers)


# FlashAttention 2, 3 and 4, vLLM's Triton attention, and its Triton and CUTLASS kernels for latents.
SCORING_KERNELS = (
    "flash_fwd_kernel",
    "flash_fwd_splitkv_kernel",
    "FlashAttnFwdSm",
    "<local=",
    "kernel_unified_attention",
    "_fwd_grouped_kernel_stage1",
    "Sm100FmhaMlaKernel",
)


def scores_keys(kernel):
    return any(name in kernel for name in SCORING_KERNELS)


def _scoring_launch(attention):
    """The one that scores the keys. Others plan its work, combine its splits or are the policy's."""
    (launch,) = (launch for launch in attention.launches if scores_keys(launch.kernel))
    return launch


def compare_decode_steps(stock, policy):
    return [
        StepComparison(name, stock.decode_step(f"a batch of {len(case.lengths)}"), policy.decode_step(name))
        for name, case in COMPARED_CASES.items()
    ]
