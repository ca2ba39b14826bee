//! Tests named lists.

use serde_json::json;
use tidegate_testkit::e2e::tidegate::TidegateProcess;

use super::{replace_file, start_with, validate};

const POLICY: &str = "
attributes: { email: { type: email }, agent: {} }
lists: { tor: { file: tor.txt }, throwaway: { file: mail.txt }, bots: { file: bots.txt } }
block: [{ ip: [{ in: tor }, 10.0.0.1] }, { email: { in: throwaway } }, { agent: { in: bots } }]
";
const FILES: [(&str, &[u8]); 3] = [
    (
        "tor.txt",
        b"\xef\xbb\xbf; Cr\xe9\xe9 par 192.0.2.99\r\n\r\n192.0.2.0/28 ; SBL1\r\n  2001:DB8::1#exit\r198.51.100.5-198.51.100.6",
    ),
    ("mail.txt", b"# Domains\n*@Mailinator.com\nAda@Example.com;spam\nTrash.Example\n@junk.example\n"),
    ("bots.txt", b"Bad Bot 1.0 # since May\n\"Mozilla (X11; Bot)\" ; quoted\n"),
];

fn is_blocked(instance: &TidegateProcess, attribute: &str, value: &str) -> bool {
    instance.verdict(&json!({ attribute: value })) == "block"
}

#[test]
fn lists_are_read_as_published() {
    let instance = start_with(POLICY, &FILES);
    for (attribute, listed, unlisted) in [
        ("ip", &["192.0.2.15", "2001:db8::1", "198.51.100.6", "10.0.0.1", "64:ff9b::192.0.2.1"][..], "192.0.2.99"),
        ("email", &["x@MAILINATOR.com", "ada@example.com", "a@trash.example", "a@junk.example"], "bob@example.com"),
        ("agent", &["Bad Bot 1.0", "Mozilla (X11; Bot)"], "Mozilla (X11"),
    ] {
        assert!(listed.iter().all(|value| is_blocked(&instance, attribute, value)), "{attribute}");
        assert!(!is_blocked(&instance, attribute, unlisted), "{attribute}");
    }
    let entries = format!("tidegate_list_entries{{file=\"{}/mail.txt\"}}", instance.folder().display());
    assert_eq!(instance.metric(&entries), Some(4));
}

#[test]
fn a_broken_list_keeps_its_entries_and_holds_up_no_other_change() {
    let instance = start_with(POLICY, &FILES);
    let blocked = || ["192.0.2.1", "203.0.113.1"].map(|ip| is_blocked(&instance, "ip", ip));
    replace_file(&instance, "tor.txt", b"203.0.113.1\n", "success");
    assert_eq!(blocked(), [false, true]);
    for broken in [&b"192.0.2.1\n192.0.2."[..], b"", b"\n", b"<!DOCTYPE html>\n"] {
        replace_file(&instance, "tor.txt", broken, "failure");
        assert_eq!(blocked(), [false, true]);
    }
    assert_eq!(instance.log_lines_containing("tor.txt, line 2: `192.0.2.`").len(), 1);

    replace_file(&instance, "bots.txt", b"New Bot", "failure");
    let edited = format!("domain: quickstart{}", POLICY.replace("10.0.0.1", "10.0.0.2"));
    replace_file(&instance, "policy.yaml", edited.as_bytes(), "failure");
    assert!(is_blocked(&instance, "agent", "New Bot") && is_blocked(&instance, "ip", "10.0.0.2"));
    assert_eq!((blocked(), instance.metric("tidegate_last_reload_successful")), ([false, true], Some(0)));

    replace_file(&instance, "tor.txt", b"# Nobody is listed.\n", "success");
    assert_eq!(blocked(), [false, false]);
}

#[test]
fn an_edit_that_names_a_missing_list_takes_effect_when_the_list_arrives() {
    let instance = start_with("block: { ip: 10.0.0.1 }", &[]);
    let edited = b"domain: quickstart\nlists: { new: { file: new.txt } }\nblock: { ip: { in: new } }";
    replace_file(&instance, "policy.yaml", edited, "failure");
    assert!(is_blocked(&instance, "ip", "10.0.0.1"));
    replace_file(&instance, "new.txt", b"10.0.0.2", "success");
    assert_eq!(["10.0.0.1", "10.0.0.2"].map(|ip| is_blocked(&instance, "ip", ip)), [false, true]);
}

#[test]
fn validate_names_the_file_and_line_of_a_mistake() {
    let too_many = "*a\n".repeat(10_001);
    for (condition, content, code, expected) in [
        ("ip: { in: l }", &b"192.0.2.1\r\n\r\nexample.com"[..], 1, "l.txt, line 3: `example.com`"),
        ("ip: { in: l }", b"10.0.0.0 255.0.0.0", 1, "may be one network or two addresses"),
        ("ip: { in: l }", b"\xff\xfe1\x000\x00", 1, "save the file as UTF-8"),
        ("ip: { in: l }", b" \r\n", 1, "the file is blank"),
        ("ip: { in: ll }", b"", 1, "did you mean `l`?"),
        ("ip: 10.0.0.1", b"", 0, "the list `l` has no effect"),
        ("user: { in: l }", b"ada\nMozilla (X11; Linux)", 0, "line 2: `#` or `;` ends the value here"),
        ("user: { in: l }", too_many.as_bytes(), 1, "more than 10,000 entries have a wildcard"),
    ] {
        let policy =
            format!("attributes: {{ user: {{}} }}\nlists: {{ l: {{ file: l.txt }} }}\nblock: {{ {condition} }}");
        let (found, output) = validate(&policy, &[("l.txt", content)]);
        assert!(found == code && output.contains(expected), "{condition}: {output}");
    }
}
