//! Bounds on everything that is read from outside. docs/semantics.md lists them for users.

const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;

/// Twenty times the largest checkpoint that we measure.
pub const ENTRIES: usize = 1_000_000;
/// About 500 bytes for each of `ENTRIES`.
pub const MANIFEST_BYTES: u64 = 512 * MIB;
/// Head and catalog pages, which we write at a fraction of this.
pub const INDEX_BYTES: u64 = 4 * MIB;
/// Room for a TensorFlow state file that lists tens of thousands of checkpoints.
pub const STATE_FILE_BYTES: u64 = 4 * MIB;
/// Sixteen times the largest job that we simulate.
pub const NODES: u32 = 16_384;
pub const CONFIG_BYTES: u64 = MIB;
/// A configuration needs five levels, and a hook's body a few more.
pub const YAML_DEPTH: usize = 32;
/// Linux's PATH_MAX, less the terminator.
pub const PATH_BYTES: usize = 4095;
/// Linux's NAME_MAX, which is also MinIO's limit on a key's segment.
pub const NAME_BYTES: usize = 255;

/// S3's limit on a key.
pub const KEY_BYTES: usize = 1024;
/// S3's limits on a multipart upload.
pub const PARTS: u64 = 10_000;
pub const MIN_PART_BYTES: u64 = 5 * MIB;
pub const MAX_PART_BYTES: u64 = 5 * 1024 * MIB;
/// The checkpoints that a trainer spares and a restore brings. A trainer that keeps more is keeping an archive, and not its best.
pub const SPARED: usize = 10;
