"""Groups keypoint candidates into instances by the distance between their tags."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from crnet_jax.methods.associative_embedding.assignment import solve_assignment

# Matching costs, in units of the rounded tag distance, which is 0 or 1 for a feasible pair.
_SCORE_WEIGHT = 0.1
_TIE_BREAK_WEIGHT = 0.03
# This exceeds the cost of any match. But one match at distance 0 plus one new instance costs less
# than two matches at distance 1.
_NEW_INSTANCE_COST = 1.2
_INFEASIBLE_COST = 10.0


class InstanceSlots(NamedTuple):
    """P slots for instances with K keypoints and T-dimensional tags."""

    cells: jax.Array  # (P, K): flat cell indices; -1 for an undetected keypoint
    score_sums: jax.Array  # (P,)
    tag_sums: jax.Array  # (P, T)

    @property
    def keypoint_counts(self) -> jax.Array:
        """(P,): the number of detected keypoints, which is 0 for an empty slot."""
        return (self.cells >= 0).sum(axis=1)

    @property
    def mean_tags(self) -> jax.Array:
        """(P, T): the mean tag of the detected keypoints."""
        return self.tag_sums / jnp.maximum(self.keypoint_counts, 1)[:, None]


def group_keypoints(
    scores: jax.Array,
    cells: jax.Array,
    tags: jax.Array,
    order: tuple[int, ...],
    threshold: float,
    max_instances: int,
) -> InstanceSlots:
    """Match the candidates of one keypoint type at a time to instances, or start new instances.

    Args:
        scores: (K, M): the scores of the candidates in descending order; -inf in unused slots.
        cells: (K, M): their flat cell indices.
        tags: (K, M, T): their tags, in units of the matching threshold.
        order: the indices of the keypoint types, in the order to process them.
        threshold: the score that a candidate must exceed.
        max_instances: the number of slots to return.

    Returns:
        The instances with the highest score sums, in descending order.
    """
    keypoint_count, _, tag_size = tags.shape
    # With extra slots, false positives of the first keypoint types do not exclude an instance whose
    # first detected keypoint is late in `order`.
    slot_count = 2 * max_instances

    def add_keypoint_type(instances: InstanceSlots, index: jax.Array) -> tuple[InstanceSlots, None]:
        is_detected = scores[index] > threshold
        slots = _match_candidates(instances, scores[index], tags[index], is_detected)
        is_new_instance = is_detected & (slots >= slot_count)
        new_slots = (instances.keypoint_counts > 0).sum() + jnp.cumsum(is_new_instance) - 1
        slots = jnp.where(is_new_instance, new_slots, slots)
        updated_instances = InstanceSlots(
            instances.cells.at[slots, index].set(cells[index], mode="drop"),
            instances.score_sums.at[slots].add(scores[index], mode="drop"),
            instances.tag_sums.at[slots].add(tags[index], mode="drop"),
        )
        return updated_instances, None

    empty_slots = InstanceSlots(
        cells=jnp.full((slot_count, keypoint_count), -1),
        score_sums=jnp.zeros(slot_count),
        tag_sums=jnp.zeros((slot_count, tag_size)),
    )
    instances, _ = jax.lax.scan(add_keypoint_type, empty_slots, jnp.array(order))
    _, top_slots = jax.lax.top_k(instances.score_sums, max_instances)
    return InstanceSlots(*(field[top_slots] for field in instances))


def _match_candidates(
    instances: InstanceSlots, scores: jax.Array, tags: jax.Array, is_detected: jax.Array
) -> jax.Array:
    """Return the slot (M,) of each candidate in the optimal assignment; P or more if unmatched.

    As in HigherHRNet, the rounded tag distance has priority over the candidate's score. A duplicate
    peak starts a fragment with the tag of a complete instance, and the two would split the later
    keypoints arbitrarily. High-scoring candidates therefore prefer the instance with the higher
    score sum, and the exact tag distance only breaks ties. Infeasible pairs have a constant cost,
    so they do not affect the assignment.
    """
    relative_scores = instances.score_sums / jnp.maximum(instances.score_sums.max(), 1e-6)
    distances = jnp.linalg.norm(tags[:, None] - instances.mean_tags, axis=-1)
    cost = (
        jnp.round(distances)
        - _SCORE_WEIGHT * jnp.clip(scores, 0, 1)[:, None] * (1 + relative_scores)
        + _TIE_BREAK_WEIGHT * distances**2
    )
    is_feasible = is_detected[:, None] & (instances.keypoint_counts > 0) & (distances < 1)
    # A separate "unmatched" column for each candidate keeps the solver's augmenting paths short.
    is_diagonal = jnp.eye(len(scores), dtype=bool)
    unmatched_cost = jnp.where(is_diagonal, _NEW_INSTANCE_COST, _INFEASIBLE_COST)
    cost = jnp.concatenate([jnp.where(is_feasible, cost, _INFEASIBLE_COST), unmatched_cost], axis=1)
    return solve_assignment(cost)


def recover_missed_keypoints(
    instances: InstanceSlots, heatmaps: jax.Array, tags: jax.Array
) -> jax.Array:
    """Assign each undetected keypoint the cell that maximizes score minus rounded tag distance.

    Args:
        instances: the result of `group_keypoints`.
        heatmaps: (K, H, W).
        tags: (T, K, H, W), in units of the matching threshold.

    Returns:
        (P, K): the flat cell indices of all keypoints. Detected keypoints keep their cells.
    """
    keypoint_count, _, width = heatmaps.shape

    def find_best_cells(instance_tag: jax.Array) -> jax.Array:
        def compute_match_scores(scores: jax.Array, tag_maps: jax.Array) -> jax.Array:
            squared_distances = sum(
                (tag_map - component) ** 2
                for tag_map, component in zip(tag_maps, instance_tag, strict=True)
            )
            return scores - jnp.round(jnp.sqrt(squared_distances))

        # Find the row first, because `max` over the whole map is much faster than `argmax`.
        rows = compute_match_scores(heatmaps, tags).max(axis=2).argmax(axis=1)
        indices = jnp.arange(keypoint_count)
        row_scores = compute_match_scores(heatmaps[indices, rows], tags[:, indices, rows])
        return rows * width + row_scores.argmax(axis=1)

    best_cells = jax.vmap(find_best_cells)(instances.mean_tags)
    return jnp.where(instances.cells >= 0, instances.cells, best_cells)
