//! Tests how fields are read from well-formed, malformed and deceptive bodies.

use super::{Body, MAX_BODY_BYTES, body_field_values};
use crate::request::{Request, RequestField};

const JSON_CONTENT_TYPE: &str = "application/json";
const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";
const MULTIPART_CONTENT_TYPE: &str = "multipart/form-data; boundary=B";
const UNREADABLE_FIELD_MARKER: &str = "unreadable";

/// Returns the values of `field` in the body, joined by spaces.
fn read_field(content_type: &str, body: &[u8], field: &str) -> String {
    let headers = vec![RequestField::new(b"Content-Type", content_type.as_bytes())];
    let found = body_field_values(
        &Request { headers, body: Body::Complete(body), ..Request::default() },
        field,
        MAX_BODY_BYTES,
    );
    found.map_or(UNREADABLE_FIELD_MARKER.into(), |values| String::from_utf8_lossy(&values.join(&b' ')).into())
}

fn multipart_body(headers_and_contents: &[(&str, &str)]) -> String {
    let part = |(headers, content): &(&str, &str)| {
        format!("--B\r\nContent-Disposition: form-data; {headers}\r\n\r\n{content}\r\n")
    };
    headers_and_contents.iter().map(part).chain(["--B--\r\n".into()]).collect()
}

#[track_caller]
fn assert_body_field_values(cases: &[(&str, &str, &str)]) {
    for (content_type, body, expected) in cases {
        assert_eq!(read_field(content_type, body.as_bytes(), "phone"), *expected, "{content_type}: {body:.200}");
    }
}

#[test]
fn json_gives_every_value_that_a_parser_could_take() {
    assert_body_field_values(&[
        (JSON_CONTENT_TYPE, r#" {"a": {"phone": "no"}, "phone": "1", "url": "x?a&phone=no"} "#, "1"),
        (JSON_CONTENT_TYPE, "\u{feff}{\"ph\\u006fne\": \"\\u0031\", \"x\\ud800\": \"\\ud800\"}", "1"),
        (JSON_CONTENT_TYPE, r#"{"phone": "1", "phone": "2", "PHONE": "3"}"#, "1 2 3"),
        (
            JSON_CONTENT_TYPE,
            r#"{"phone": 13800138000, "phone": 1.3800138e10, "phone": 13800138000.00}"#,
            &["13800138000"; 3].join(" "),
        ),
        (JSON_CONTENT_TYPE, r#"{"phone": 123456789012345678901}"#, "123456789012345678901"),
        (JSON_CONTENT_TYPE, &format!(r#"{{"deep": {}{}, "phone": "1"}}"#, "[".repeat(50_000), "]".repeat(50_000)), "1"),
        (JSON_CONTENT_TYPE, r#"{"phone": null}"#, ""),
        (JSON_CONTENT_TYPE, "{}", ""),
        (JSON_CONTENT_TYPE, r#"{"phone": ["1"]}"#, UNREADABLE_FIELD_MARKER),
        (JSON_CONTENT_TYPE, r#"[{"phone": "1"}]"#, UNREADABLE_FIELD_MARKER),
        (JSON_CONTENT_TYPE, r#"{"phone": "1"} {"phone": "2"}"#, UNREADABLE_FIELD_MARKER),
        (JSON_CONTENT_TYPE, r#"{"phone": "1", "#, UNREADABLE_FIELD_MARKER),
        (JSON_CONTENT_TYPE, r#"/* */ {"phone": "1"}"#, UNREADABLE_FIELD_MARKER),
    ]);
    assert_eq!(
        read_field(JSON_CONTENT_TYPE, br#"{"a": {"b": 1}, "a": {"B": 2}, "a.b": 3, "a": null}"#, "a.b"),
        "1 2 3"
    );
    assert_eq!(read_field(JSON_CONTENT_TYPE, br#"{"a": [{"b": 1}]}"#, "a.b"), UNREADABLE_FIELD_MARKER);
}

#[test]
fn a_wrong_content_type_does_not_hide_a_field() {
    let multipart = multipart_body(&[("name=phone", "1")]);
    for content_type in [
        JSON_CONTENT_TYPE,
        FORM_CONTENT_TYPE,
        MULTIPART_CONTENT_TYPE,
        "text/plain",
        "",
        "Application/JSON;Charset=\"UTF-8\"",
        "text/x; charset=ISO-8859-1",
    ] {
        assert_body_field_values(&[
            (content_type, r#"{"phone": "1"}"#, "1"),
            (content_type, "a=b&phone=%31", "1"),
            (content_type, &multipart, "1"),
        ]);
    }
    assert_body_field_values(&[
        (FORM_CONTENT_TYPE, r#"{"phone": "1", "x": "&phone=2&"}"#, "1 2"),
        ("application/json; charset=utf-7", r#"{"+AHA-hone": "1"}"#, UNREADABLE_FIELD_MARKER),
        ("application/json; charset=utf-8; charset=ibm037", r#"{"phone": "1"}"#, UNREADABLE_FIELD_MARKER),
        ("text/plain; charset=gbk", "phone=%D6%D0", UNREADABLE_FIELD_MARKER),
        (FORM_CONTENT_TYPE, "phone[]=1", UNREADABLE_FIELD_MARKER),
        (FORM_CONTENT_TYPE, r#"data={"a": 1}&phone=1"#, "1"),
        (FORM_CONTENT_TYPE, r#"/* &phone=2& */ {"phone": "1"}"#, UNREADABLE_FIELD_MARKER),
        (JSON_CONTENT_TYPE, r#"f({"phone": "1", "x": "&phone=2&"})"#, UNREADABLE_FIELD_MARKER),
        ("multipart/form-data; boundary=A", &format!("&phone=2&\r\n{multipart}"), UNREADABLE_FIELD_MARKER),
        ("multipart/form-data; boundary = 'B'", &multipart, UNREADABLE_FIELD_MARKER),
    ]);
    let utf16: Vec<u8> = r#"{"phone": "1"}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read_field("text/plain", &utf16, "phone"), UNREADABLE_FIELD_MARKER);
}

#[test]
fn multipart_is_read_only_where_parsers_agree() {
    let well_formed =
        multipart_body(&[("name=\"file\"; filename=\"phone\"", "\0\r\nphone=no"), ("name=\"phone\"", "1")]);
    assert_body_field_values(&[
        (MULTIPART_CONTENT_TYPE, &well_formed, "1"),
        (
            "multipart/form-data; charset=utf-8; Boundary=\"B\"",
            &format!("preamble\n{}", well_formed.replace("\r\n", "\n")),
            "1",
        ),
        (
            MULTIPART_CONTENT_TYPE,
            &multipart_body(&[("name=x; name=phone", "1"), ("name*=utf-8''%70hone", "2"), (r#"NAME="p\hone""#, "3")]),
            "1 2 3",
        ),
        (MULTIPART_CONTENT_TYPE, &multipart_body(&[("name=other", "1")]), ""),
        (MULTIPART_CONTENT_TYPE, well_formed.trim_end_matches("--B--\r\n"), UNREADABLE_FIELD_MARKER),
        (MULTIPART_CONTENT_TYPE, &format!("{well_formed}{well_formed}"), UNREADABLE_FIELD_MARKER),
        (MULTIPART_CONTENT_TYPE, &multipart_body(&[("name=phone", "1--B")]), UNREADABLE_FIELD_MARKER),
        (MULTIPART_CONTENT_TYPE, &multipart_body(&[("\r\n name=phone", "1")]), UNREADABLE_FIELD_MARKER),
        (MULTIPART_CONTENT_TYPE, &multipart_body(&[("name*0=ph; name*1=one", "1")]), UNREADABLE_FIELD_MARKER),
        (
            MULTIPART_CONTENT_TYPE,
            &multipart_body(&[("name=phone\r\nContent-Transfer-Encoding: quoted-printable", "=31")]),
            UNREADABLE_FIELD_MARKER,
        ),
        (
            MULTIPART_CONTENT_TYPE,
            &multipart_body(&[("name=phone\r\nContent-Type: text/plain; charset=utf-16", "1\0")]),
            UNREADABLE_FIELD_MARKER,
        ),
        ("multipart/form-data; boundary=A; boundary=B", &well_formed, UNREADABLE_FIELD_MARKER),
    ]);
}

#[test]
fn oversized_compressed_and_truncated_bodies_are_unreadable() {
    let padded = |length: usize| format!("phone=1&{}", "x".repeat(length - "phone=1&".len()));
    assert_body_field_values(&[
        (FORM_CONTENT_TYPE, &padded(MAX_BODY_BYTES), "1"),
        (FORM_CONTENT_TYPE, &padded(MAX_BODY_BYTES + 1), UNREADABLE_FIELD_MARKER),
    ]);
    assert_eq!(read_field(FORM_CONTENT_TYPE, "a=1&".repeat(2000).as_bytes(), "a"), UNREADABLE_FIELD_MARKER);
    let repeated = format!("{{{}\"b\":1}}", "\"a\":1,".repeat(2000));
    assert_eq!(read_field(JSON_CONTENT_TYPE, repeated.as_bytes(), "a"), UNREADABLE_FIELD_MARKER);
    let headers = vec![RequestField::new(b"content-encoding", b"gzip")];
    assert!(
        body_field_values(
            &Request { headers, body: Body::Complete(b"x"), ..Request::default() },
            "phone",
            MAX_BODY_BYTES
        )
        .is_err()
    );
    assert!(
        body_field_values(&Request { body: Body::Truncated, ..Request::default() }, "phone", MAX_BODY_BYTES).is_err()
    );
}
