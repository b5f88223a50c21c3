//! Enums that are stored, and shown, as one word.
//!
//! A node cannot read a row with a word that it does not know, and serves beside newer ones during an
//! upgrade. So a stored word is never removed, and is first written a release after it was added.

// A word is a `tt`, since `utoipa` does not see through a `literal` and would list the variants' names.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:tt),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant),+
        }

        impl $name {
            #[allow(dead_code)]
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> std::result::Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("unknown word {text:?}")),
                }
            }
        }
    };
}
pub(crate) use words;

#[cfg(test)]
mod tests {
    use serde_json::json;
    use utoipa::PartialSchema;

    words!(Sample {
        OneWay = "one_way",
        Other = "other",
    });

    #[test]
    fn the_schema_lists_the_words_that_are_on_the_wire() {
        assert_eq!(json!(Sample::schema())["enum"], json!(["one_way", "other"]));
        assert_eq!(json!(Sample::ALL), json!(["one_way", "other"]));
    }
}
