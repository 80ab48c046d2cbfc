"""Choosing the renderer, and the checks that hold for all of them."""

from collections.abc import Callable, Mapping
from typing import Any

from gpu_fabric.node_image.merge.merger import Merger
from gpu_fabric.node_image.merge.user_data import UserData, as_text
from gpu_fabric.node_image.result import NodeImage, Rendered
from gpu_fabric.node_image.systems import bottlerocket, cloud_init, nodeadm, openshift, talos
from gpu_fabric.spec import PoolSpec, Problem, SpecError
from gpu_fabric.spec.boot.judge import judge
from gpu_fabric.spec.boot.missing import without_given
from gpu_fabric.spec.needs import Needs, needs_of
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.rules import node_image as node_image_rules
from gpu_fabric.spec.support import table as support

EC2_LIMIT_BYTES = 16 * 1024

Pool = PoolKeys | Mapping[str, Any]

_RENDERERS: dict[str, Callable[[Needs, str, Merger], Rendered]] = {
    "al2023": nodeadm.render,
    "bottlerocket": bottlerocket.render,
    "openshift": openshift.render,
    "rhel": cloud_init.render,
    "talos": talos.render,
    "ubuntu": cloud_init.render,
}


def render(pool: Pool, user_data: UserData | None = None) -> NodeImage:
    """The settings for a pool's nodes, with your own `user_data` merged in. Raises `SpecError`.

    `pool` is written as in GpuPassthroughCluster's `pools`. `user_data` is text, a file's bytes, or plain data.
    """
    return render_needs(pool_needs(pool), user_data)


def node_settings(pool: PoolSpec) -> dict[str, Any] | None:
    """`render` as JSON-able data, or None for a pool without `nodeImage`."""
    return render(pool).to_data() if pool.node_image else None


def pool_needs(pool: Pool) -> Needs:
    spec = PoolSpec.parse(pool)
    if spec.node_image is None:
        fix = f"is required to render node settings; add it, with `os` one of {', '.join(_RENDERERS)}"
        raise SpecError([Problem(("nodeImage",), fix)], f"pool {spec.name}")
    return needs_of(spec, spec.node_image)


def render_needs(needs: Needs, user_data: UserData | None) -> NodeImage:
    image = needs.image
    try:
        text = as_text(user_data, image.os)
    except SpecError as error:
        raise SpecError(error.problems, "the user data") from None
    rendered, merger = _merge(needs, text)
    given = {statement.fact for statement in merger.notes.statements}
    if (fewer := without_given(needs, given)) != needs:
        rendered, merger = _merge(fewer, text)
    verdict = judge(fewer, merger.notes.statements)
    if rendered is None or merger.problems or verdict.problems:
        raise SpecError([*merger.problems, *verdict.problems], "the user data")
    if user_data is not None and not text:
        merger.warn((), "the user data is empty, so nothing was merged")
    if image.os == "al2023" or (image.variant or "").startswith("aws-"):
        check_ec2_limit(rendered.text)
    of_system = [warning for warning in support.warnings(needs.pool) if warning.path[0] == "nodeImage"]
    return NodeImage(
        **vars(rendered),
        os=image.os,
        kernel_arguments=list(needs.kernel_arguments),
        modules=list(needs.modules),
        labels=dict(needs.labels),
        taints=[taint.to_data() for taint in needs.taints],
        warnings=[*of_system, *node_image_rules.warnings(needs.pool, given), *merger.warnings, *verdict.warnings],
    )


def _merge(needs: Needs, text: str) -> tuple[Rendered | None, Merger]:
    merger = Merger()
    try:
        return _RENDERERS[needs.image.os](needs, text, merger), merger
    except SpecError as error:
        merger.problems += error.problems
        return None, merger


def check_ec2_limit(text: str) -> None:
    if (size := len(text.encode())) > EC2_LIMIT_BYTES:
        cause = f"the merged user data is {size} bytes, and EC2 takes at most {EC2_LIMIT_BYTES} (16 KB)"
        raise SpecError([Problem((), f"{cause}; have the node download large files instead")], "the user data")
