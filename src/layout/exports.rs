//! Tells from the times of an export's files that the trainer has written over some of them and has yet to write the rest.
//! Both lists are sorted by path. It does no I/O.

use crate::model::node::Node;

fn namesake<'a>(nodes: &'a [Node], node: &Node) -> Option<&'a Node> {
    nodes.binary_search_by(|other| other.path.cmp(&node.path)).ok().map(|index| &nodes[index])
}

/// The old and the new version of each file that has been written anew.
pub fn rewritten<'a>(old: &'a [Node], new: &'a [Node]) -> impl Iterator<Item = (&'a Node, &'a Node)> {
    old.iter()
        .filter_map(|was| Some((was, namesake(new, was).filter(|now| !now.stamp.is_same_write(was.stamp))?)))
}

/// The old version of the first file that has been written anew, and those that followed it closely then and not now.
pub fn unfinished_rewrite<'a>(old: &'a [Node], new: &'a [Node]) -> Option<(&'a Node, Vec<&'a Node>)> {
    let (opener, again) = rewritten(old, new).min_by_key(|(was, _)| was.written_ns)?;
    let is_mate = |was: &&Node| {
        let (gap_ns, rest_ns) = (
            was.written_ns.saturating_sub(opener.written_ns),
            again.written_ns.saturating_sub(was.written_ns),
        );
        (0..rest_ns / 2).contains(&gap_ns)
            && namesake(new, was).is_some_and(|now| now.stamp.is_same_write(was.stamp))
    };
    Some((opener, old.iter().filter(is_mate).collect()))
}
