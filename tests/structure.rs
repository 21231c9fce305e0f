//! Holds the product's source to the rules in docs/architecture.md. Test code is exempt from them.

#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// A module's path from the crate's root.
type Module = Vec<String>;

#[derive(Default)]
struct Source {
    children: BTreeSet<String>,
    /// What each imported name stands for, as it is written.
    imports: BTreeMap<String, Vec<String>>,
    /// Every path that the code mentions.
    paths: BTreeSet<Vec<String>>,
    types: Vec<String>,
    /// The types that have methods here.
    implemented: BTreeSet<String>,
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    let is_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

impl Source {
    fn import(&mut self, tree: &UseTree, mut path: Vec<String>, is_used_here: bool) {
        let (last, name) = match tree {
            UseTree::Path(next) => {
                path.push(next.ident.to_string());
                return self.import(&next.tree, path, is_used_here);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, path.clone(), is_used_here));
            }
            UseTree::Glob(_) => return,
            UseTree::Name(last) => (&last.ident, None),
            UseTree::Rename(last) => (&last.ident, Some(last.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        self.paths.extend(is_used_here.then(|| path.clone()));
        self.imports.insert(name.unwrap_or_else(|| path.last().unwrap().clone()), path);
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => return,
            Item::Mod(module) => drop(self.children.insert(module.ident.to_string())),
            Item::Use(import) => {
                self.import(&import.tree, Vec::new(), matches!(import.vis, syn::Visibility::Inherited))
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => self.types.push(ident.to_string()),
            Item::Impl(methods) if methods.trait_.is_none() => {
                if let syn::Type::Path(owner) = &*methods.self_ty {
                    self.implemented.insert(owner.path.segments.last().unwrap().ident.to_string());
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        // One word in lower case is a variable, even if a module has the same name.
        if names.len() > 1 || names[0].starts_with(char::is_uppercase) {
            self.paths.insert(names);
        }
        visit::visit_path(self, path);
    }
}

fn sources() -> BTreeMap<Module, Source> {
    let (root, mut all) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), BTreeMap::new());
    let mut waiting = vec![Module::new()];
    while let Some(module) = waiting.pop() {
        let stem = root.join(module.join("/"));
        let files = [stem.with_extension("rs"), stem.join("mod.rs"), stem.join("lib.rs")];
        let text = files.iter().find_map(|file| std::fs::read_to_string(file).ok()).unwrap();
        let mut source = Source::default();
        source.visit_file(&syn::parse_file(&text).unwrap());
        waiting
            .extend(source.children.iter().map(|child| [&module[..], std::slice::from_ref(child)].concat()));
        all.insert(module, source);
    }
    assert!(all.len() > 100, "the sources were not found");
    all
}

/// The module that defines what a path names, or `None` if that is another crate.
fn resolve(all: &BTreeMap<Module, Source>, from: &Module, path: &[String]) -> Option<Module> {
    let mut module = from.clone();
    for (index, name) in path.iter().enumerate() {
        let source = &all[&module];
        match name.as_str() {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            "self" => {}
            _ if source.children.contains(name) => module.push(name.clone()),
            _ => {
                return match source.imports.get(name).filter(|import| import[0] != *name) {
                    Some(import) => resolve(all, &module, &[import, &path[index + 1..]].concat()),
                    None => (index > 0).then_some(module),
                };
            }
        }
    }
    // Importing a module's name uses nothing of it yet.
    (all[&module].children.is_empty()).then_some(module)
}

fn dependencies() -> BTreeMap<Module, BTreeSet<Module>> {
    let all = sources();
    let used_by = |module: &Module| {
        let used = all[module].paths.iter().filter_map(|path| resolve(&all, module, path));
        used.filter(|used| used != module).collect()
    };
    all.keys().filter(|module| !module.is_empty()).map(|module| (module.clone(), used_by(module))).collect()
}

#[test]
fn a_layer_uses_only_the_rows_below_it_in_the_manual() {
    let manual = include_str!("../docs/architecture.md");
    let rows =
        manual.lines().skip_while(|line| !line.starts_with("| Layer")).take_while(|line| !line.is_empty());
    let rows: Vec<_> = rows.map(|row| row.split('|').nth(1).unwrap()).collect();
    let row = |module: &Module| {
        let row = rows.iter().position(|row| row.contains(&format!("`{}`", module[0])));
        row.unwrap_or_else(|| panic!("docs/architecture.md has no row for {}", module[0]))
    };
    let mut upward = Vec::new();
    for (module, used) in dependencies() {
        let is_upward = |used: &&Module| used[0] != module[0] && row(used) <= row(&module);
        upward.extend(used.iter().filter(is_upward).map(|used| (module.join("/"), used.join("/"))));
    }
    assert_eq!(upward, []);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let uses = dependencies();
    let reached_from = |start: &Module| {
        let (mut reached, mut waiting) = (BTreeSet::new(), Vec::from_iter(&uses[start]));
        while let Some(module) = waiting.pop() {
            if reached.insert(module) {
                waiting.extend(&uses[module]);
            }
        }
        reached
    };
    let mut circular = Vec::new();
    for (module, used) in &uses {
        let leads_back = |used: &&Module| reached_from(used).contains(module);
        circular.extend(used.iter().filter(leads_back).map(|used| (module.join("/"), used.join("/"))));
    }
    assert_eq!(circular, []);
}

/// Each name that more than `most` files list, with those files.
fn in_more_files_than(most: usize, names: impl Fn(&Source) -> Vec<String>) -> Vec<(String, Vec<String>)> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (module, source) in sources() {
        names(&source).into_iter().for_each(|name| files.entry(name).or_default().push(module.join("/")));
    }
    files.into_iter().filter(|(_, files)| files.len() > most).collect()
}

#[test]
fn no_two_types_have_the_same_name() {
    assert_eq!(in_more_files_than(1, |source| source.types.clone()), []);
}

#[test]
fn no_type_has_methods_in_more_than_three_files() {
    assert_eq!(in_more_files_than(3, |source| Vec::from_iter(source.implemented.clone())), []);
}
