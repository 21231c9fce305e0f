//! The names of an SQLite database and of the files that belong to it.

use crate::model::path::RelPath;

const DATABASES: [&str; 4] = [".db", ".db3", ".sqlite", ".sqlite3"];
/// SQLite keeps unfinished and recent changes in the first two. It rebuilds the third.
const DATABASE_PARTS: [&str; 3] = ["-journal", "-wal", "-shm"];

/// The path of the database that the file is, or is a part of.
pub fn database_of(path: &str) -> Option<&str> {
    let main = DATABASE_PARTS.iter().find_map(|end| path.strip_suffix(end)).unwrap_or(path);
    DATABASES.iter().any(|end| main.ends_with(end)).then_some(main)
}

/// The files that SQLite may keep beside the database.
pub fn database_parts(database: &str) -> impl Iterator<Item = RelPath> {
    DATABASE_PARTS.into_iter().filter_map(move |end| RelPath::new(format!("{database}{end}")).ok())
}
