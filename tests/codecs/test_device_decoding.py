import numpy as np
import torch
from PIL import Image

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.spec import TaskSpec
from tests.images import encoded, pixels
from tests.recipes.tasks import build_task


def test_decoding_on_the_device_gives_the_crops_that_threads_give():
    check_crops("cpu")


def check_crops(device):
    turned, image = Image.Exif(), Image.fromarray(pixels(0, 6, 8)).resize((120, 90), Image.BICUBIC)
    turned[0x0112] = 6
    rows = [encoded(image), encoded(image, "JPEG", exif=turned)]
    rows += [encoded(image.convert(mode), "JPEG", subsampling=0) for mode in ("RGB", "L", "CMYK", "RGB")]

    def batch(decoder, where):
        config = resolve("imagenet-1h", {"image": {"decoder": decoder, "size": 48}})
        encoder = build_task(config, TaskSpec.for_images(["a"]), torch.device(where)).loader.inputs
        loaded = encoder.loader(6, training=True)(MicroBatch(0, 0, 0, np.arange(6), ()), {"image": rows})
        return encoder.finish(encoder.stage(loaded), training=True)

    ours = batch("device", device)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    # One grey level is 0.017.
    assert (ours.cpu() - batch("threads", "cpu")).abs().mean((1, 2, 3)).max() < 0.02
