"""Lists the headers that say what a column holds, in order of preference, and spelled as `key_of` returns them."""

# ruff: noqa: SIM905

import re

IMAGES = """image imagepath imagefile imagefilename img imgpath path filepath filepaths paths file filename filenames
    fname imagename imgname images photo picture video imageid imgid fileid id idcode name""".split()
IDS = [key for key in IMAGES if key != "name"] + "sampleid rowid index idx row sample".split()
LABELS = """label labels class classname labelname target targets category classid labelid categoryid classes
    classlabel classindex breed species diagnosis dx tag tags choice groundtruth""".split()
CLASS_NAMES = """classname classnames labelname displayname categoryname signname name names label labels class classes
    category categories breed species""".split()
CLASS_INDICES = "classid classindex classidx labelid categoryid id label class target index idx".split()
NEVER_LABELS = re.compile(r"(image|img)?(width|height|channels)|split|subset|usage|k?fold|isvalid")
METADATA = re.compile(  # Such a column holds the labels only if there is no other.
    r"(file)?size|[wh]|set|dataset|weight|url|date|time(stamp)?|notes?|comments?|source|licen[cs]e|id|index|idx"
)
ENDS_IN_ID = re.compile(r"[\W_][Ii][Dd]$|[a-z]I[Dd]$")  # This matches "photo_id" and "PassengerId", but not "acid".
ROW_NAMES = re.compile(r"|Unnamed: [\d.]+|level_0|\.\.\.1")  # the headers of the index in pandas and R


def key_of(header: str) -> str:
    """Returns a header's letters and digits in lower case, so that "File Name" and "file_name" are equal."""
    return re.sub(r"[\W_]", "", header.casefold())
