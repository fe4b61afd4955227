"""A linear sum assignment solver that minimizes the number of loop iterations.

A GPU synchronizes with the host after each `while_loop` iteration. `optax.assignment` runs several
iterations for every row, including those of empty slots. This solver iterates only for rows whose
minimum-cost column is also that of an earlier row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_UNASSIGNED = -1


class _AssignmentState(NamedTuple):
    """A partial assignment, in which each assigned row minimizes `cost[row] + column_duals`."""

    assigned_columns: jax.Array  # (R,): the column of each row, or `_UNASSIGNED`
    column_duals: jax.Array  # (C,)

    @property
    def has_unassigned_rows(self) -> jax.Array:
        return (self.assigned_columns == _UNASSIGNED).any()


class _SearchState(NamedTuple):
    """The state of Dijkstra's algorithm over the alternating paths from one unassigned row."""

    path_costs: jax.Array  # (C,): the reduced cost of the shortest known path to each column
    predecessor_rows: jax.Array  # (C,): the last row on that path
    is_visited: jax.Array  # (C,) bool
    path_assignments: jax.Array  # (R, R): `assigned_columns` after applying the path to each row

    @property
    def nearest_column(self) -> jax.Array:
        """The unvisited column with the lowest path cost."""
        return jnp.where(self.is_visited, jnp.inf, self.path_costs).argmin()

    @property
    def augmented_assignment(self) -> jax.Array:
        """(R,): `assigned_columns` after applying the path to `nearest_column`."""
        last_row = self.predecessor_rows[self.nearest_column]
        is_last_row = jnp.arange(len(self.path_assignments)) == last_row
        return jnp.where(is_last_row, self.nearest_column, self.path_assignments[last_row])


def solve_assignment(cost: jax.Array) -> jax.Array:
    """Assign a distinct column to each row, with the minimum total cost.

    Args:
        cost: (R, C) finite values, with R <= C.

    Returns:
        (R,): the column of each row.
    """
    rows = jnp.arange(len(cost))
    best_columns = cost.argmin(axis=1)
    has_conflict = ((best_columns[:, None] == best_columns) & (rows[:, None] > rows)).any(axis=1)
    return jax.lax.while_loop(
        lambda state: state.has_unassigned_rows,
        lambda state: _assign_next_row(cost, state),
        _AssignmentState(
            jnp.where(has_conflict, _UNASSIGNED, best_columns), jnp.zeros_like(cost[0])
        ),
    ).assigned_columns


def _assign_next_row(cost: jax.Array, state: _AssignmentState) -> _AssignmentState:
    """Assign one row along the shortest augmenting path, as the Jonker-Volgenant algorithm does."""
    row_count, column_count = cost.shape
    rows, columns = jnp.arange(row_count), jnp.arange(column_count)

    def should_continue(search: _SearchState) -> jax.Array:
        # Under `vmap`, this also runs for solved problems, which may have no unassigned column.
        return state.has_unassigned_rows & (state.assigned_columns == search.nearest_column).any()

    def visit_nearest_column(search: _SearchState) -> _SearchState:
        column = search.nearest_column
        row = jnp.where(state.assigned_columns == column, rows, 0).max()
        reduced_costs = cost[row] + state.column_duals
        path_costs = search.path_costs[column] + reduced_costs - reduced_costs[column]
        is_visited = search.is_visited | (columns == column)
        is_shorter = ~is_visited & (path_costs < search.path_costs)
        return _SearchState(
            jnp.where(is_shorter, path_costs, search.path_costs),
            jnp.where(is_shorter, row, search.predecessor_rows),
            is_visited,
            jnp.where(rows[:, None] == row, search.augmented_assignment, search.path_assignments),
        )

    start_row = state.assigned_columns.argmin()
    path_assignments = jnp.broadcast_to(state.assigned_columns, (row_count, row_count))
    search = _SearchState(
        path_costs=cost[start_row] + state.column_duals,
        predecessor_rows=jnp.full_like(columns, start_row),
        is_visited=jnp.zeros(column_count, bool),
        path_assignments=path_assignments,
    )
    search = jax.lax.while_loop(should_continue, visit_nearest_column, search)
    shortest_path_cost = search.path_costs[search.nearest_column]
    dual_updates = jnp.where(search.is_visited, shortest_path_cost - search.path_costs, 0)
    return _AssignmentState(search.augmented_assignment, state.column_duals + dual_updates)
