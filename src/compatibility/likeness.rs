//! Compares JSON of an earlier build with this one's, which may have more fields.

use serde_json::Value;

#[track_caller]
pub fn assert_keeps(present: &Value, recorded: &Value) {
    let lost = differences("", present, recorded);
    assert!(lost.is_empty(), "\n{}", lost.join("\n"));
}

fn differences(path: &str, present: &Value, recorded: &Value) -> Vec<String> {
    match (present, recorded) {
        (Value::Object(present), Value::Object(recorded)) => (recorded.iter())
            .flat_map(|(name, recorded)| match present.get(name) {
                Some(present) => differences(&format!("{path}/{name}"), present, recorded),
                None => vec![format!("{path}/{name} is gone")],
            })
            .collect(),
        (Value::Array(present), Value::Array(recorded)) if present.len() == recorded.len() => {
            (present.iter().zip(recorded).enumerate())
                .flat_map(|(n, (present, recorded))| {
                    differences(&format!("{path}/{n}"), present, recorded)
                })
                .collect()
        }
        _ if present == recorded => Vec::new(),
        _ => vec![format!("{path} was {recorded}, and is now {present}")],
    }
}

#[test]
fn a_field_may_be_added_but_none_dropped_or_changed() {
    use serde_json::json;

    let count = |present| differences("", &present, &json!({"a": [{"b": null}]})).len();
    assert_eq!(count(json!({"a": [{"b": null, "c": 1}], "d": 2})), 0);
    assert_eq!(count(json!({"a": [{}]})), 1);
    assert_eq!(count(json!({"a": [{"b": 0}]})), 1);
    assert_eq!(count(json!({"a": [{"b": null}, {"b": null}]})), 1);
}
