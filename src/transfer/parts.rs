//! How many blocks go up in one request. Each request is billed, so parts are as large as they can be while there are
//! still enough of them to fill a link, and a failed one is soon sent again.

use crate::model::limits::MIB;

/// A file has at most this many parts, which is about as many connections as a distant store needs to fill a gigabit.
const PARTS_OF_FILE: u64 = 80;
/// A checkpoint has at least this many. With fewer, its last files would all end together, and followers could fetch none ahead.
const PARTS_OF_CHECKPOINT: u64 = 200;
/// At S3's list prices, a terabyte in such parts costs 8 cents. A larger one would save little, and lose more in a retry.
const LARGEST_PART: u64 = 64 * MIB;

/// The bytes of each part but the last, a multiple of `block`. Some stores want the parts of a file to be of one size.
/// `checkpoint` is all that is sent with the file, and `quick` the most that the link is known to send in good time.
pub fn size(block: u64, file: u64, checkpoint: u64, quick: Option<u64>) -> u64 {
    let wanted = file.div_ceil(PARTS_OF_FILE).div_ceil(block).max(checkpoint / PARTS_OF_CHECKPOINT / block);
    let most = LARGEST_PART.div_ceil(block).min(quick.map_or(u64::MAX, |bytes| bytes / block));
    block * wanted.min(most).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    #[test]
    fn parts_grow_with_the_upload_as_far_as_the_link_allows() {
        let mib = |file, checkpoint, quick| size(5 * MIB, file, checkpoint, quick) / MIB;
        assert_eq!(
            [40_000_000, GB, 2 * GB, 2048 * MIB, 100 * GB].map(|file| mib(file, file, None)),
            [5, 15, 25, 30, 65]
        );
        assert_eq!([GB, 8 * GB, 100 * GB].map(|checkpoint| mib(GB / 8, checkpoint, None)), [5, 35, 65]);
        assert_eq!([0, 12 * MIB, GB].map(|quick| mib(100 * GB, 100 * GB, Some(quick))), [5, 10, 65]);
        assert_eq!(size(525 * MIB, 5 << 40, 5 << 40, None), 525 * MIB);
    }
}
