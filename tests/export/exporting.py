import pytest
import torch

import mte
from tests.models.samples import assert_close, images_for


def export_and_compare(encoder, folder, format, out="export", atol=1e-5):
    """Export, run the printed snippet on five images, and compare with the encoder itself."""
    encoder.save(folder / "run")
    code = mte.export_backbone(folder / "run", format=format, out=folder / out)["snippet"]
    pixels = images_for(encoder, 5).sigmoid()
    mean, std = (
        torch.tensor(values).view(-1, 1, 1)
        for values in (encoder.preprocessing.mean, encoder.preprocessing.std)
    )
    names = run_snippet(code, pixels)
    assert_close(names["features"], encoder((pixels - mean) / std), atol)
    return names["model"]


def run_snippet(code, pixels):
    names = {"ours": pixels.numpy()}
    assert code.count("pixels = np.zeros") == 1
    exec(code.replace("pixels = np.zeros", "pixels = ours  # "), names)
    return names


def refusal(encoder, folder, format):
    encoder.save(folder / "run")
    with pytest.raises(mte.UserError) as error:
        mte.export_backbone(folder / "run", format=format, out=folder / "new" / "export")
    assert [path.name for path in folder.iterdir()] == ["run"]
    return str(error.value)
