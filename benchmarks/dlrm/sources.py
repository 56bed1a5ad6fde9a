"""MLCommons' prepared click logs. `--download` fetches the form with whole rows."""

from mlperf_train.benchmarks.dlrm.settings import DlrmSettings
from mlperf_train.interface.sources import Hosted, Source

# MLCommons' list leaves the first MD5 blank. It is the one that NVIDIA's entries publish.
_ROWS = {"train_data.bin": "4d48daf07cc244f6fa933b832d7fe5a3", "val_data.bin": "c7ca591ad3fd2b09b75d99fa4fc210e2"}
_LIST = Hosted("dlrmv2-preprocessed-criteo-click-logs", "CC BY-NC-SA 4.0, so not for commercial use", "LICENSE.txt")

DAY_FILES = ("day_{}_labels.npy", "day_{}_dense.npy", "day_{}_sparse_multi_hot.npz")
# The reference's form has a line for each day, with the MD5s of those three files.
_DAYS = """
    4db255ce4388893e7aa1dcf157077975 427113b0c4d85a8fceaf793457302067 9287c283b01087427df915257300bf36
    fb40746738a7c6f4ee021033bdd518c5 3afc11c56062d8bbea4df300b5a42966 f4fedd921a4b214b03d0dfcd31cc30e6
    f0adfec8191781e3f201d45f923e6ea1 4e73d5bb330c43826665bec142c6b407 2a15bdd8d25781c4cdcf5d791dfd19f9
    69caadf4d219f18b83f3591fe76f17c7 df1f3395e0da4a06aa23b2e069ff3ad9 0341aaee2f661f9e939a39d7a6be0aea
    c4a6a16342f0770d67d689c6c173c681 27868a93adc66c47d4246acbad8bb689 e8db54dbf5fe438ecb76fcc2d520f31a
    9e3e17f345474cfbde5d62b543e07d6b e9bc6de06d09b1feebf857d9786ee15c fd35a7a2bc0ba63935b4b1c742eca018
    945cef1132ceab8b23f4d0e269522be2 09c8bf0fd4798172e0369134ddc7204a 7d5c72b6bbe8be1dfa1f69db5c7e64fd
    5ff5e7eef5b88b80ef03d06fc7e81bcf ae718f0d6d29a8b605ae5d12fad3ffcc 59bcb9855243d3a5c0ae56daa18e1033
    43871397750dfdc69cadcbee7e95f2bd 5a589746fd15819afbc70e2503f94b35 b9f7fbccae6bb9fdabf30259b5e305f0
    f851934555147d436131230ebbdd5609 4bb86eecb92eb4e3368085c2b1bab131 03da5bf484870a3c77f66befc680ad04
    e3b3f6f974c4820064db0046bbf954c8 7fc29f50da6c60185381ca4ad1cb2059 eb048fc4fbd7ffa7932b81a523fe5a39
    26219e9c89c6ce831e7da273da666df1 df822ae73cbaa016bf7d371d87313b56 a2ebee45c9836c8c8598610a6a3e9d60
    f0ca7ce0ab6033cdd355df94d11c7ed7 015968b4d9940ec9e28cc34788013d6e 0dd59855e1a7b65c42f7e7af303c610e
    4b099b9200bbb490afc08b5cd63daa0e 9d79239a9e976e4dd9b8839c7cbe1eba 7510698f3fcff9f3d7ef9dd478e637aa
    80cae15e032ffb9eff292738ba4d0dce 9242e6c974603ec235f163f72fdbc766 562978b7b93e179f1adb9b9f5e1dc338
    a6a730d1ef55368f3f0b21d32b039662 64c6c0fcd0940f7e0d7001aa945ec8f8 042967232f016fbccf0d40d72d0b48bb
    5a71a29d8df1e8baf6bf28353f1588d4 5c75b60e63e9cf98dec13fbb64839c10 7b59170fb0e2d1e78f15cb60cea22723
    0a814b7eb83f375dd5a555ade6908356 9798bccb5a67c5eac834153ea8bbe110 5054c54515d2574cda0f11646787df44
    a4fa26ada0d4c312b7e3354de0f5ee30 cda094dfe7f5711877a6486f9863cd4b 28d3dbf6c70e68f01df12a4c3298f754
    b21ad457474b01bd3f95fc46b6b9f04b 0f0b2c0ed279462cdcc6f79252fd3395 db7554263a1754d3e29341d0f03bc2f0
    9555e572e8bee22d71db8c2ac121ea8a 95ffc084f6cafe382afe72cbcae186bc 91ee92ffb4810c26e157c1335ef4de06
    672edc866e7ff1928d15338a99e5f336 4680683973be5b1a890c9314cfb2e93b 2c99fad7b146b0ba581dce34f640f44e
    733da710c5981cb67d041aa1039e4e6b 3d56f190639398da2bfdc33f87cd34f0 c7ba52c5aaf24d76acca22a0cb13b737
    dd68f93301812026ed6f58dfb0757fa7 cdf7af87cbc7e9b468c0be46b1767601 c46b7e31ec6f2f8768fa60bdfc0f6e40
"""


def sources(settings: DlrmSettings) -> list[Source]:
    if settings.datadir and not (settings.datadir / "train_data.bin").exists():
        names = [name.format(day) for day in range(24) for name in DAY_FILES]
        if any((settings.datadir / name).exists() for name in names):  # A download completes the form that is there.
            days = Hosted(f"{_LIST.name}-reference", _LIST.licence)
            return [Source("DATADIR", dict(zip(names, _DAYS.split(), strict=True)), days)]
    return [Source("DATADIR", _ROWS, _LIST)]


SOURCES = sources
