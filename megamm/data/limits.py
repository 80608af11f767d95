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
