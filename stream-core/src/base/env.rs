//! Settings from the environment, as people type them.

/// A variable's value, without the spaces and quotes that shells and env files leave around it.
/// One that is blank counts as unset.
pub(crate) fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    let value = value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'');
    (!value.is_empty()).then(|| value.to_owned())
}

/// Whether a variable is set to anything but a word for "off", in any letter case.
pub(crate) fn switch_is_on(name: &str) -> bool {
    const OFF: [&str; 6] = ["0", "false", "f", "off", "no", "n"];
    setting(name).is_some_and(|value| !OFF.iter().any(|off| value.eq_ignore_ascii_case(off)))
}
