"""Groups near-duplicates by their pixels, so that the groups do not depend on a model."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from mte.data.sources.base import Indices
from mte.evaluation.duplicates import Signatures, contrast, matching_pairs

_SHARE_OF_RUNNER_UP = 0.3
_SHARE_OF_CONTRAST = 0.2


def near_duplicates(signatures: Signatures) -> Indices:
    """For each image, the first row of its group, which is its own if it has no copy."""
    rows = np.flatnonzero(np.isfinite(signatures[:, -1]))
    # Exact copies first, because a search among thousands of blank images would crawl.
    distinct, first, inverse = np.unique(
        signatures[rows], return_index=True, return_inverse=True, axis=0
    )
    pairs = [(rows, rows[first[inverse.ravel()]])]
    pairs += [(rows[first[a]], rows[first[b]]) for a, b in matching_pairs(distinct, distinct)]
    rows = np.unique(_first_of_group(pairs, len(signatures))[rows])
    one, other = _isolated_pairs(signatures[rows])
    return _first_of_group([*pairs, (rows[one], rows[other])], len(signatures))


def _isolated_pairs(signatures: Signatures) -> tuple[Indices, Indices]:
    """Coarser copies: two images far closer to each other than either is to any third."""
    if len(signatures) < 3:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    thumbnails = signatures[:, :-1]
    distances, nearest = NearestNeighbors(n_neighbors=2).fit(thumbnails).kneighbors()
    gap, runner_up = distances.T / np.sqrt(thumbnails.shape[1])  # root mean square, in levels
    limit = np.minimum(_SHARE_OF_RUNNER_UP * runner_up, _SHARE_OF_CONTRAST * contrast(signatures))
    partner = nearest[:, 0]
    paired = np.flatnonzero(gap < np.minimum(limit, limit[partner]))
    return paired, partner[paired]


def _first_of_group(pairs: list[tuple[Indices, Indices]], count: int) -> Indices:
    one, other = map(np.concatenate, zip(*pairs, strict=True))
    links = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    _, component = connected_components(links, directed=False)
    return np.unique(component, return_index=True)[1][component]
