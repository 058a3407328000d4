"""The headers that say what a column holds, as `key_of` spells them, the likeliest first."""

import re

from convnet.tables.reader import Table

IMAGES = """image imagepath imagefile imagefilename img imgpath path filepath filepaths paths file filename filenames
    fname imagename imgname images photo picture video imageid imgid fileid id idcode name""".split()  # noqa: SIM905
LABELS = """label labels class classname labelname target targets category classid labelid categoryid classes
    classlabel classindex breed species diagnosis dx tag tags""".split()  # noqa: SIM905
CLASS_NAMES = """classname classnames labelname displayname categoryname name names label labels class classes category
    categories signname""".split()  # noqa: SIM905
IDS = [key for key in IMAGES if key != "name"] + "index idx sampleid rowid row".split()  # noqa: SIM905
METADATA = re.compile(
    r"(image|img|file)?(width|height|size|channels)|[wh]|split|set|subset|dataset|usage|k?fold|isvalid|weight|url|date"
    r"|time(stamp)?|notes?|comments?|source|licen[cs]e|id|index|idx"
)


def label_column(table: Table, taken: int | None = None) -> int | None:
    """Returns the column whose header says that it holds the labels, other than the one `taken` by the images."""
    keys = table.keys
    return table.column_among(key for key in LABELS if taken is None or not keys or key != keys[taken])
