"""A ViT and every scheme, written out from the equations in loops over one image's tokens."""

import math
from itertools import product

import torch
import torch.nn.functional as F


class LiteralVit:
    """Takes only the weights from `backbone`. `schemes` maps names to all their options."""

    def __init__(self, backbone, schemes, built_grid):
        self.weights = dict(backbone.named_parameters()) | dict(backbone.named_buffers())
        self.config, self.schemes, self.built_grid = backbone.config, schemes, built_grid
        self.head_dim = self.config.dim // self.config.heads

    def __call__(self, image, extra):
        """The global token, the patches and the extra tokens."""
        w, schemes, size = self.weights, self.schemes, self.config.patch_size
        maps = F.conv2d(image, w["patch_embed.proj.weight"], w["patch_embed.proj.bias"], size)
        self.grid = tuple(maps.shape[1:])
        self.cells = list(product(*map(range, self.grid)))
        patches = [maps[:, row, column] for row, column in self.cells]
        prefix = [token for name in ("cls_token", "reg_token") if name in w for token in w[name][0]]
        self.first, self.main = len(prefix), len(prefix) + len(patches)
        x = prefix + patches + list(extra)

        (owner,) = schemes.keys() & {"learned", "sincos", "lape", "pvg", "mpvg"} or {None}
        table = chained = self.table(owner) if owner else []
        if owner != "lape":
            x = self.add(x, table)
        centralised = self.cpe(patches) if "cpe" in schemes else []
        for block in range(self.config.depth):
            x, name = self.add(x, centralised), f"blocks.{block}"
            read = [self.norm(f"{name}.norm1", token) for token in x]
            if owner == "lape" or (owner in ("pvg", "mpvg") and block >= 1):
                chained = [self.norm(f"position.{owner}.{name}", row) for row in chained]
                read = self.add(read, chained)
            x = [a + b for a, b in zip(x, self.attention(block, read), strict=True)]
            hidden = [self.linear(f"{name}.mlp.fc1", self.norm(f"{name}.norm2", t)) for t in x]
            x = [
                token + self.linear(f"{name}.mlp.fc2", F.gelu(h))
                for token, h in zip(x, hidden, strict=True)
            ]
            if "peg" in schemes and block < schemes["peg"]["blocks"]:
                x = self.add(x, self.convolve(f"position.peg.{name}", x[self.first : self.main]))
        y = [self.norm("norm", token) for token in x]
        if owner == "mpvg":
            y = self.add(y, self.mpvg_last(table))
        patches = torch.stack(y[self.first : self.main])
        return y[0] if "cls_token" in w else patches.mean(0), patches, torch.stack(y[self.main :])

    def add(self, tokens, rows):
        """The rows end at the last patch."""
        tokens = list(tokens)
        for index, row in enumerate(rows, self.main - len(rows)):
            tokens[index] = tokens[index] + row
        return tokens

    def linear(self, name, x):
        return self.weights[f"{name}.weight"] @ x + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = (x - x.mean()) / (x.var(correction=0) + self.config.norm_eps).sqrt()
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def table(self, owner):
        options = self.schemes[owner]
        if "sincos" in (owner, options.get("table")):
            quarter = self.config.dim // 4
            rows = [
                [
                    wave(place / 10000 ** (band / quarter))
                    for place in cell
                    for wave in (math.sin, math.cos)
                    for band in range(quarter)
                ]
                for cell in product(*map(range, self.built_grid))
            ]
            prefix, patches = [], torch.tensor(rows).double()
        else:
            table = self.weights[f"position.{owner}.table"][0]
            prefix, patches = list(table[: self.first]), table[self.first :]
        maps = patches.T.reshape(1, -1, *self.built_grid)
        maps = F.interpolate(maps, self.grid, mode="bicubic", antialias=options["antialias"])
        return prefix + [maps[0, :, row, column] for row, column in self.cells]

    def mpvg_last(self, table):
        last = self.schemes["mpvg"]["last"]
        if last in ("bias", "random"):
            return [self.weights["position.mpvg.offset"]] * len(self.cells)
        sign = -1 if last == "flipped" else 1
        return [sign * self.norm("position.mpvg.last_norm", row) for row in table]

    def convolve(self, name, patches):
        kernel = self.weights[f"{name}.weight"][:, 0]
        height, width = kernel.shape[1:]
        outputs = []
        for row, column in self.cells:
            total = self.weights[f"{name}.bias"]
            for (other_row, other_column), patch in zip(self.cells, patches, strict=True):
                down, across = other_row - row + height // 2, other_column - column + width // 2
                if 0 <= down < height and 0 <= across < width:
                    total = total + kernel[:, down, across] * patch
            outputs.append(total)
        return outputs

    def cpe(self, patches):
        for layer in (0, 2):
            patches = [F.gelu(p) for p in self.convolve(f"position.cpe.blocks.0.{layer}", patches)]
        return self.convolve("position.cpe.blocks.0.4", patches)

    def attention(self, block, x):
        projected = [self.linear(f"blocks.{block}.attn.qkv", token) for token in x]
        mixed = [[] for _ in x]
        for head in range(self.config.heads):
            q, k, v = (
                [token.view(3, -1, self.head_dim)[part, head] for token in projected]
                for part in range(3)
            )
            if "rope" in self.schemes:
                for index, cell in enumerate(self.cells, self.first):
                    q[index], k[index] = self.rotate(q[index], cell), self.rotate(k[index], cell)
            on_grid = (dict(zip(self.cells, part[self.first :], strict=False)) for part in (q, k))
            bias = self.bias(block, *on_grid)
            for i in range(len(x)):
                keys = range(self.main if i < self.main else len(x))
                logits = [q[i] @ k[j] + bias.get((i - self.first, j - self.first), 0) for j in keys]
                shares = (torch.stack(logits) / math.sqrt(self.head_dim)).softmax(0)
                mixed[i].append(shares @ torch.stack([v[j] for j in keys]))
        return [self.linear(f"blocks.{block}.attn.proj", torch.cat(heads)) for heads in mixed]

    def rotate(self, vector, cell):
        half, bands = self.head_dim // 2, self.head_dim // 4
        turn = torch.zeros(self.head_dim, self.head_dim).double()
        for a, (place, band) in enumerate(product(cell, range(bands))):
            angle, b = place * self.schemes["rope"]["base"] ** (-band / bands), a + half
            turn[a, a] = turn[b, b] = math.cos(angle)
            turn[a, b], turn[b, a] = -math.sin(angle), math.sin(angle)
        return turn @ vector

    def bias(self, block, q, k):
        """Unscaled, by the two patches' numbers."""
        total = {}
        for name in self.schemes.keys() & {"cope", "sape2"}:
            term = getattr(self, name)(self.weights[f"position.{name}.blocks.{block}"], q, k)
            for (i, a), (j, b) in product(enumerate(self.cells), repeat=2):
                total[i, j] = total.get((i, j), 0) + term(a, b)
        return total

    def lines(self, cell):
        """The cell's row and then its column, each with the cell's own place in it."""
        row, column = cell
        yield [(row, c) for c in range(self.grid[1])], column
        yield [(r, column) for r in range(self.grid[0])], row

    def gates(self, query, keys):
        return [torch.sigmoid(query @ key / math.sqrt(self.head_dim)) for key in keys]

    def cope(self, tables, q, k):
        if not self.schemes["cope"]["axial"]:
            assert len(tables[0]) == math.prod(self.built_grid) + 1
            gates = {a: self.gates(q[a], k.values()) for a in self.cells}
            return lambda a, b: q[a] @ between(tables[0], sum(gates[a][self.cells.index(b) :]))

        assert len(tables[0]) == max(self.built_grid) + 1
        gates = {
            a: [self.gates(q[a], [k[c] for c in line]) for line, _ in self.lines(a)]
            for a in self.cells
        }
        return lambda a, b: (
            q[a] @ between(tables[0], sum(gates[a][0][b[1] :]))
            + q[a] @ between(tables[1], sum(gates[a][1][b[0] :]))
        )

    def sape2(self, tables, q, k):
        assert len(tables[0]) == max(self.built_grid) + 1
        options, profiles = self.schemes["sape2"], {}
        for a in self.cells:
            for axis, (line, own) in enumerate(self.lines(a)):
                gates = self.gates(q[a], [k[c] for c in line])
                if not options["gate_gradient"]:
                    gates = [gate.detach() for gate in gates]
                spans = [
                    gates[c:]
                    if options["sum"] == "suffix"
                    else gates[min(c, own) : max(c, own) + 1]
                    for c in range(len(line))
                ]
                u = k[a] if options["mode"] == "k" else q[a]
                profiles[a, axis] = torch.stack([u @ between(tables[axis], sum(s)) for s in spans])
        return lambda a, b: sum((profiles[a, axis] - profiles[b, axis]).norm() for axis in (0, 1))


def between(table, position):
    if position >= len(table) - 1:
        return table[-1]
    below = math.floor(position.item())
    return table[below] * (below + 1 - position) + table[below + 1] * (position - below)
