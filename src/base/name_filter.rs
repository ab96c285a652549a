//! Choosing network devices by name, from a variable of this library's or else from NCCL's.

use super::env;

/// The devices that a variable allows.
#[derive(Clone, Debug)]
pub(crate) struct NameFilter {
    /// The variable and its value, for messages.
    pub variable: &'static str,
    pub value: String,
    /// The list names the devices to avoid.
    excludes: bool,
    /// An item is a whole name, and not the start of one.
    exact: bool,
    /// Each is a name, with or without `:PORT`.
    items: Vec<String>,
}

impl NameFilter {
    /// Reads `ours`, a list of whole names. If that is unset, it reads the variable `of_nccl`.
    pub fn from_env(ours: &'static str, of_nccl: &'static str) -> Option<Self> {
        let own = env::text(ours).map(|value| Self::of_names(ours, &value));
        own.or_else(|| env::text(of_nccl).map(|value| Self::in_nccl_syntax(of_nccl, &value)))
    }

    pub fn of_names(variable: &'static str, list: &str) -> Self {
        let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
        let items = items.map(Into::into).collect();
        Self { variable, value: list.into(), excludes: false, exact: true, items }
    }

    /// A list of prefixes. A leading `^` inverts it, and a `=` after that asks for whole names.
    fn in_nccl_syntax(variable: &'static str, value: &str) -> Self {
        let (excludes, rest) = value.strip_prefix('^').map_or((false, value), |rest| (true, rest));
        let (exact, list) = rest.strip_prefix('=').map_or((false, rest), |list| (true, list));
        Self { value: value.into(), excludes, exact, ..Self::of_names(variable, list) }
    }

    /// `port` is `None` for a device without ports, whose name may have a colon.
    pub fn allows(&self, name: &str, port: Option<u8>) -> bool {
        let matches = |item: &String| {
            let mut fields = item.split(':');
            let wanted = if port.is_some() { fields.next().unwrap_or(item) } else { item };
            let is_port = |port| fields.next().is_none_or(|wanted| wanted.parse() == Ok(port));
            (name == wanted || (!self.exact && name.starts_with(wanted)))
                && port.is_none_or(is_port)
        };
        self.items.iter().any(matches) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nccl_s_syntax_has_prefixes_whole_names_ports_and_exclusions() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("rxe0", 1)];
        let allowed = |filter: NameFilter| {
            ports.map(|(name, port)| u8::from(filter.allows(name, Some(port))))
        };
        for (value, expected) in [
            ("mlx5_1", [1, 1, 1, 0]),
            ("=mlx5_1", [1, 1, 0, 0]),
            ("=mlx5_1:2,rxe0", [0, 1, 0, 1]),
            ("mlx5:1", [1, 0, 1, 0]),
            ("^mlx5_1", [0, 0, 0, 1]),
            ("^=mlx5_1:1", [0, 1, 1, 1]),
        ] {
            assert_eq!(allowed(NameFilter::in_nccl_syntax("", value)), expected, "{value}");
        }
        assert_eq!(allowed(NameFilter::of_names("", "mlx5_1, rxe")), [1, 1, 0, 0]);
        let alias = NameFilter::in_nccl_syntax("", "=eth0:1");
        assert!(alias.allows("eth0:1", None) && !alias.allows("eth0", None));
    }
}
