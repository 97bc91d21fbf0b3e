"""The mbarrier instructions that a ring's steps become. Templates use the ring, not these."""

from __future__ import annotations

from warptune_compiler.intrinsics.spelling import asm, device, shared
from warptune_compiler.ir.intrinsic import Effect, Intrinsic


def _on_barrier(name: str, text: str, value: str = "") -> Intrinsic:
    inputs, parameters = [shared("barrier")], "u64* barrier"
    if value:
        inputs.append(f'"r"({value})')
        parameters += f", u32 {value}"
    signature = f"void {name}({parameters})"
    return Intrinsic(
        name,
        device(signature, asm(text, inputs=inputs, memory=True)),
        effects=(Effect(0, reads=True, writes=True, bytes=8, align=8),),
        hopper_only=True,
    )


init = _on_barrier("mbarrier_init", "mbarrier.init.shared::cta.b64 [%0], %1;", "arrivals")
expect = _on_barrier(
    "mbarrier_expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "bytes"
)
arrive = _on_barrier("mbarrier_arrive", "mbarrier.arrive.shared::cta.b64 _, [%0];")
arrive_at_block = _on_barrier(
    "mbarrier_arrive_at_block",
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    "rank",
)
wait = _on_barrier(
    "mbarrier_wait",
    "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
    "@!done bra retry; }",
    "parity",
)
publish = Intrinsic(
    "mbarrier_publish",
    device("void mbarrier_publish()", asm("fence.mbarrier_init.release.cluster;", memory=True)),
    hopper_only=True,
)
