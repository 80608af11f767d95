"""What a row may hold. Each is checked before the work that it guards, so a refusal is quick."""

ROW_BYTES = 64 * 2**20  # of JSON
NESTING = 64
MESSAGES = 1000
PARTS = 100_000  # messages, content parts, calls and frames together
MEDIA_ITEMS = 1000
MEDIA_BYTES = 2**30  # of a download, or of a sample in a tar
IMAGE_PIXELS = 150_000_000  # also of one frame
VIDEO_PIXELS = 2_000_000_000  # over the frames that are taken
AUDIO_SECONDS = 3600
READ_SECONDS = 120  # to fetch or decode one item

# What a file may hold.
YAML_BYTES = 16 * 2**20  # also with its aliases written out
YAML_VALUES = 1_000_000
BRACE_NAMES = 1_000_000  # that a pattern stands for
UNPACKED_BYTES = 128 * 2**20  # Beyond this, a compressed file may grow only by the next factor.
EXPANSION = 200
MIXTURE_PARTS = 10_000
REPEATS = 1000  # of a mixture's part

# What is indexed behind URLs.
INDEXED_FILES = 10_000
INDEXED_BYTES = 200 * 2**30
