//! Prepares a JSON schema for llguidance: closes its objects, and refuses what would be slow or reach a dead end.
//!
//! An object that lists its keys and leaves `additionalProperties` unset gets only those keys, because a small model
//! otherwise invents keys without end. Subschemas are identified by their JSON pointers.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use serde_json::{Value, json};

use super::keywords::rewrite_keywords;
use super::patterns::{check_pattern, find_exhaustive_matches};

/// Compile time is quadratic in an object's optional properties, so the limit is on the sum of their squares.
const MAX_OPTIONAL_PROPERTIES: usize = 1000;
/// The compiler multiplies out the branches of the `anyOf`s that an `allOf` joins.
const MAX_COMBINATIONS: usize = 256;
const MAX_VISITS: usize = 100_000;

const LISTING_KEYWORDS: [&str; 2] = ["properties", "patternProperties"];
/// With one of these, closing an object could exclude keys that the schema needs.
const OPEN_KEYWORDS: [&str; 4] = ["minProperties", "propertyNames", "const", "enum"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enforcement {
    Strict,
    /// Keywords that cannot be enforced are dropped.
    BestEffort,
}

/// The subschemas that can apply to one value: some roots, and what `$ref`, `allOf`, `anyOf` and `oneOf` lead to.
#[derive(Default)]
struct Group {
    members: Vec<String>,
    shapes: HashMap<String, Shape>,
    /// Whether several members constrain one object's keys, so that each must admit the keys of all.
    is_conjunction: bool,
    has_unresolved_reference: bool,
}

#[derive(Clone, Copy)]
struct Shape {
    branch_count: usize,
    constrains_keys: bool,
}

struct Preparer {
    root: Value,
    enforcement: Enforcement,
    rewritten: HashSet<String>,
    /// For each object to close, the keys that it must admit.
    closed: BTreeMap<String, Vec<String>>,
    /// Objects that stay open because some use of them needs it.
    open: HashSet<String>,
    visit_count: usize,
    compile_cost: usize,
}

/// An error is a cause, which starts with the subschema's pointer if there is one to blame.
pub fn prepare_schema(schema: Value, enforcement: Enforcement) -> Result<Value, String> {
    let (rewritten, closed, open) = Default::default();
    let mut preparer = Preparer { root: schema, enforcement, rewritten, closed, open, visit_count: 0, compile_cost: 0 };
    let mut pending = vec![vec![String::new()]];
    let mut visited = HashSet::new();
    while let Some(roots) = pending.pop() {
        if visited.insert(roots.clone()) {
            pending.extend(preparer.visit_group(&roots)?);
        }
    }
    let Preparer { mut root, closed, open, .. } = preparer;
    for (pointer, keys) in closed.into_iter().filter(|(pointer, _)| !open.contains(pointer)) {
        if let Some(schema) = root.pointer_mut(&pointer).filter(|schema| schema.is_object()) {
            keys.iter().for_each(|key| _ = get_property(schema, key));
            schema["additionalProperties"] = false.into();
        }
    }
    Ok(root)
}

/// The pointer that a schema's `$ref` names, if it is a plain pointer into the same document.
pub fn resolve_reference(schema: &Value) -> Option<String> {
    schema["$ref"].as_str()?.strip_prefix('#').map(String::from)
}

/// Lists `key` in `properties`, with the schema `true` if it is new.
fn get_property<'a>(schema: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let properties = schema.as_object_mut()?.entry("properties").or_insert(json!({})).as_object_mut()?;
    Some(properties.entry(key).or_insert(true.into()))
}

fn has_any(schema: &Value, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| schema.get(keyword).is_some())
}

fn list_keys(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flat_map(|map| map.keys().map(String::as_str))
}

fn list_required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The pointers, relative to `schema`, of the subschemas for its properties and items.
fn list_children(schema: &Value) -> Vec<String> {
    let mut children = Vec::new();
    for keyword in LISTING_KEYWORDS {
        let escape = |key: &str| key.replace('~', "~0").replace('/', "~1");
        children.extend(list_keys(&schema[keyword]).map(|key| format!("/{keyword}/{}", escape(key))));
    }
    for keyword in ["additionalProperties", "items", "prefixItems", "additionalItems"] {
        match &schema[keyword] {
            Value::Array(items) => children.extend((0..items.len()).map(|index| format!("/{keyword}/{index}"))),
            Value::Object(_) => children.push(format!("/{keyword}")),
            _ => {}
        }
    }
    children
}

impl Preparer {
    fn get_schema(&self, pointer: &str) -> &Value {
        self.root.pointer(pointer).unwrap_or(&Value::Null)
    }

    /// Returns the roots of the groups for the value's properties and items.
    fn visit_group(&mut self, roots: &[String]) -> Result<Vec<Vec<String>>, String> {
        let mut group = Group::default();
        let shapes: Vec<Shape> = roots.iter().map(|root| self.expand(root, &mut group)).try_collect()?;
        group.is_conjunction |= shapes.iter().filter(|shape| shape.constrains_keys).count() > 1;
        let mut child_groups = Vec::new();
        for members in group.members.chunks(if group.is_conjunction { usize::MAX } else { 1 }) {
            self.close_objects(members, group.has_unresolved_reference)?;
            let mut children: BTreeMap<String, Vec<String>> = BTreeMap::new();
            for member in members {
                for child in list_children(self.get_schema(member)) {
                    children.entry(child.clone()).or_default().push(format!("{member}{child}"));
                }
            }
            child_groups.extend(children.into_values());
        }
        Ok(child_groups)
    }

    fn expand(&mut self, pointer: &str, group: &mut Group) -> Result<Shape, String> {
        self.visit_count += 1;
        if self.visit_count > MAX_VISITS {
            return Err(format!("its references expand to more than {MAX_VISITS} subschemas"));
        }
        if let Some(&shape) = group.shapes.get(pointer) {
            return Ok(shape);
        }
        if self.rewritten.insert(pointer.into()) {
            rewrite_keywords(&mut self.root, pointer);
            self.check_patterns(pointer)?;
        }
        let schema = self.get_schema(pointer);
        let constrains_keys =
            has_any(schema, &[&LISTING_KEYWORDS[..], &OPEN_KEYWORDS, &["required", "additionalProperties"]].concat());
        let own_shape = Shape { branch_count: 1, constrains_keys };
        // A cycle of references finds this provisional shape.
        group.shapes.insert(pointer.into(), own_shape);
        group.members.push(pointer.into());

        let target = resolve_reference(schema).filter(|target| self.root.pointer(target).is_some());
        group.has_unresolved_reference |= target.is_none() && schema.get("$ref").is_some();
        let mut conjuncts = vec![own_shape];
        conjuncts.extend(target.map(|target| self.expand(&target, group)).transpose()?);
        for keyword in ["allOf", "anyOf", "oneOf"] {
            let indexes = 0..self.get_schema(pointer)[keyword].as_array().map_or(0, Vec::len);
            let parts: Vec<Shape> =
                indexes.map(|index| self.expand(&format!("{pointer}/{keyword}/{index}"), group)).try_collect()?;
            let object_count = parts.iter().filter(|part| part.constrains_keys).count();
            // Closed separately, the branches of a `oneOf` would look disjoint when they are not.
            group.is_conjunction |= keyword == "oneOf" && object_count > 1;
            if keyword == "allOf" {
                conjuncts.extend(parts);
            } else if !parts.is_empty() {
                let branch_count = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.branch_count));
                conjuncts.push(Shape { branch_count, constrains_keys: object_count > 0 });
            }
        }
        let branch_count = conjuncts.iter().fold(1, |product: usize, part| product.saturating_mul(part.branch_count));
        if branch_count > MAX_COMBINATIONS && conjuncts.iter().all(|part| part.branch_count < branch_count) {
            return Err(format!(
                "#{pointer} combines its `anyOf`s into {branch_count} alternatives, and the limit is {MAX_COMBINATIONS}"
            ));
        }
        let object_count = conjuncts.iter().filter(|part| part.constrains_keys).count();
        group.is_conjunction |= object_count > 1;
        let shape = Shape { branch_count, constrains_keys: object_count > 0 };
        group.shapes.insert(pointer.into(), shape);
        Ok(shape)
    }

    fn check_patterns(&mut self, pointer: &str) -> Result<(), String> {
        let Some(schema) = self.root.pointer_mut(pointer).filter(|schema| schema.is_object()) else { return Ok(()) };
        for keyword in ["pattern", "patternProperties"] {
            let patterns = schema[keyword].as_str().into_iter().chain(list_keys(&schema[keyword]));
            let Some(cause) = patterns.filter_map(|pattern| check_pattern(pattern).err()).next() else { continue };
            if self.enforcement == Enforcement::Strict {
                return Err(format!("#{pointer}/{keyword}: {cause}"));
            }
            schema.as_object_mut().expect("it is an object").shift_remove(keyword);
            if keyword == "patternProperties" {
                schema["additionalProperties"] = true.into();
            }
        }
        Ok(())
    }

    /// `members` all constrain one object.
    fn close_objects(&mut self, members: &[String], has_unresolved_reference: bool) -> Result<(), String> {
        let schemas = || members.iter().map(|member| self.get_schema(member));
        let required: HashSet<&str> = schemas().flat_map(list_required).collect();
        let keys = schemas().flat_map(|schema| list_keys(&schema["properties"]).chain(list_required(schema)));
        let keys: Vec<String> = keys.unique().map(String::from).collect();
        let optional_count = keys.len() - required.len();
        // A bound on the property count compiles the object once for each optional property.
        let is_counted = schemas().any(|schema| has_any(schema, &["minProperties", "maxProperties"]));
        let stays_open = has_unresolved_reference
            || schemas().any(|schema| {
                let admits_other_keys = schema.get("additionalProperties").is_some_and(|schema| schema != false);
                admits_other_keys
                    || has_any(schema, &OPEN_KEYWORDS)
                    || members.len() > 1 && has_any(schema, &["patternProperties"])
            });

        self.compile_cost += optional_count.pow(if is_counted { 3 } else { 2 });
        if self.compile_cost > MAX_OPTIONAL_PROPERTIES.pow(2) {
            return Err(format!(
                "#{} has {optional_count} optional properties, which is too many: the limit is \
                 {MAX_OPTIONAL_PROPERTIES} for one object, and lower for several or with a bound on their count",
                members[0]
            ));
        }
        for member in members {
            let schema = self.get_schema(member);
            if stays_open {
                self.open.insert(member.clone());
            } else if has_any(schema, &LISTING_KEYWORDS) && schema.get("additionalProperties").is_none() {
                self.visit_count += keys.len();
                self.closed.entry(member.clone()).or_default().extend(keys.iter().cloned());
            }
            self.fold_exhausted_patterns(member, &keys)
                .map_err(|cause| format!("#{member}/patternProperties: {cause}"))?;
        }
        Ok(())
    }

    /// A pattern that matches only listed keys would let the grammar start a further key and never finish it.
    fn fold_exhausted_patterns(&mut self, pointer: &str, keys: &[String]) -> Result<(), String> {
        let Some(schema) = self.root.pointer_mut(pointer) else { return Ok(()) };
        for (pattern, value_schema) in
            schema.get("patternProperties").and_then(Value::as_object).cloned().unwrap_or_default()
        {
            let Some(matches) = find_exhaustive_matches(&pattern, keys)? else { continue };
            for key in matches {
                if let Some(property) = get_property(schema, key) {
                    *property = json!({"allOf": [property.take(), value_schema]});
                }
            }
            schema["patternProperties"].as_object_mut().expect("it was just read").shift_remove(&pattern);
        }
        Ok(())
    }
}
