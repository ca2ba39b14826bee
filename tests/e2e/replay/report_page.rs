//! Tests the replay's HTML page in a real browser, by measuring what is drawn.

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::e2e::browser::{Browser, ENTER, PHONE_WIDTH, TAB};

use super::{
    replay_log_in_folder,
    report_figures::{YEAR, log_line, steady_log},
};

const POLICY: &str = "domain: shop
attributes: { phone: { query: phone, type: phone, region: CN }, api_key: { query: key, type: secret } }
rules:
  - { name: address, key: [ip], limits: [{ rate: 50/s, burst: 100 }] }
  - { name: sms, key: [ip], limits: [{ distinct: 5/hour, of: phone }] }
  - { name: api, key: [api_key], limits: [{ fixed: 2/hour }] }
  - { name: pages, key: [ip, path], when: { path: /catalogue/* }, limits: [{ fixed: 2/minute, shadow: true }] }
  - { name: bytes, limits: [{ fixed: 1000G/day, cost: 1M }] }
  - { name: unused, when: { path: /never }, limits: [{ fixed: 1/day }] }
";

/// Lists every word and number on the page with the boxes in which it is drawn. An address counts as one number.
const DRAWN_WORDS: &str = r"(() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), words = [];
    while (walker.nextNode()) {
        for (const { 0: text, index } of walker.currentNode.data.matchAll(/\w+([.,:]+\w+)*/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, index);
            range.setEnd(walker.currentNode, index + text.length);
            words.push({ text, boxes: [...range.getClientRects()] });
        }
    }
    return words;
})()";

/// Replays 20 minutes of steady traffic, with bursts and the lines in `strays`, and opens the page at a phone's width.
fn open_report(strays: &[(usize, i64)]) -> (Browser, TempDir) {
    let mut lines = steady_log(12_000);
    let long_path = "/catalogue/garden/furniture/tables/round-oak-table-with-chairs";
    let bursts = (0..3000)
        .map(|number| log_line(number / 30, "203.0.113.9", &format!("/?phone=1380013{number:04}")))
        .chain((0..180).map(|_| log_line(100, "2001:db8:aaaa:bbbb::1", "/")))
        .chain((0..9).map(|number| log_line(100, "192.0.2.1", &format!("/?key=sk_{}", number % 2))))
        .chain((0..9).map(|_| log_line(100, "2001:db8:aaaa:cccc::1", long_path)));
    lines.extend(bursts);
    // Each line starts with its time, so this sorts by time.
    lines.sort();
    for &(position, second) in strays {
        lines.insert(position, log_line(second, "198.51.100.7", "/"));
    }
    let folder = TempDir::new().unwrap();
    replay_log_in_folder(&folder, POLICY, &["--html", "report.html"], lines.concat().as_bytes());
    let page = Browser::open(&format!("file://{}/report.html", folder.path().display()));
    page.set_width(PHONE_WIDTH);
    (page, folder)
}

/// Returns the relative luminance of a colour that the page draws, as WCAG defines it.
fn luminance(page: &Browser, selector: &str, property: &str) -> f64 {
    let colour = format!("getComputedStyle(document.querySelector('{selector}')).{property}");
    let channels: [f64; 3] =
        serde_json::from_value(page.evaluate(&format!(r"{colour}.match(/\d+/g).map(Number)"))).unwrap();
    let linear = |value: f64| if value <= 0.04045 { value / 12.92 } else { ((value + 0.055) / 1.055).powf(2.4) };
    channels.iter().zip([0.2126, 0.7152, 0.0722]).map(|(channel, weight)| weight * linear(channel / 255.0)).sum()
}

fn contrast(one: f64, other: f64) -> f64 {
    (one.max(other) + 0.05) / (one.min(other) + 0.05)
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn every_word_is_whole_readable_and_on_the_page() {
    let (page, _folder) = open_report(&[(9000, YEAR)]);
    for width in [390, 768, 1280] {
        page.set_width(width);
        let words_where = |test: &str| {
            page.evaluate(&format!("{DRAWN_WORDS}.filter(({{ text, boxes }}) => {test}).map(word => word.text)"))
        };
        for word in ["180", "p99.9", "203.0.113.9", "furniture"] {
            assert_ne!(words_where(&format!("text == '{word}' && boxes.length == 1")), json!([]), "{word}");
        }
        for fault in [
            "boxes.length > 1",
            "boxes.some(box => box.height < 14)",
            "boxes.some(box => box.left < 0 || box.right > document.documentElement.clientWidth)",
        ] {
            assert_eq!(words_where(fault), json!([]), "{fault} at {width} px");
        }
        let narrowest_plot = "Math.min(...[...document.querySelectorAll('.track, svg')].map(plot => plot.clientWidth))";
        assert!(page.evaluate(narrowest_plot).as_u64().unwrap() > 150, "{width} px");
        assert_eq!(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{width} px");
    }
    page.assert_readable("replay");
    // Without this tag, a phone lays the page out as a desktop would and shrinks it.
    assert_eq!(page.evaluate("document.querySelector('meta[name=viewport]').content.includes('device-width')"), true);
    assert_eq!([page.evaluate("document.scripts.length"), page.console_errors()], [json!(0), json!([])]);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_distinct_peak_is_shown_in_full() {
    let (page, _folder) = open_report(&[]);
    assert_eq!(page.texts("section:nth-of-type(2) .peaks .number"), ["3,000"]);
    assert_eq!(page.texts("section:nth-of-type(2) h3 + .columns .keys td"), ["ip=203.0.113.9", "3,000"]);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_rates_plot_says_what_it_is_measured_against() {
    let (page, _folder) = open_report(&[]);
    let note = &page.texts("section:nth-of-type(1) .note")[0];
    assert!(
        note.contains("measured against its burst, because") && note.contains("101: the burst of 100, plus"),
        "{note}"
    );
    assert_eq!(page.texts("section:nth-of-type(1) .legend"), ["Burst 100 + 1 = 101", "Within", "Over"]);
    let crosses_the_line = "[...document.querySelectorAll('section:nth-of-type(1) .track')].map(track =>
        [track.nextSibling.innerText, track.firstChild.clientWidth > parseFloat(getComputedStyle(track, '::after').left)])";
    let expected = json!([["1", false], ["1", false], ["9", false], ["180", true], ["180", true]]);
    assert_eq!(page.evaluate(crosses_the_line), expected);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn lines_with_a_wrong_year_leave_the_timeline_as_it_was() {
    let drawn_timeline = |page: &Browser| -> (Value, _) {
        let bars = "[...document.querySelectorAll('rect')].map(bar => bar.getBoundingClientRect())";
        (
            page.evaluate(&format!("{bars}.map(box => [box.x, box.width, box.height].map(Math.round))")),
            page.texts(".axis > span"),
        )
    };
    let expected = drawn_timeline(&open_report(&[]).0);
    assert!(expected.0.as_array().unwrap().len() > 150);
    assert_eq!(expected.1, ["1 Mar 2026 10:00:00 UTC", "1 Mar 2026 10:20:00 UTC"]);

    let (page, _folder) = open_report(&[(0, -YEAR), (9000, YEAR), (12_000, -YEAR)]);
    assert_eq!(drawn_timeline(&page), expected);
    let remarks = [
        "Lines dated over a day before earlier lines: 1. They are left out of all counts. The first is standard \
         input:12001, dated 1 Mar 2025 10:00:00 UTC.",
        "Lines dated long before the rest: 1, of which 0 refused. They count at their own time, and are left off the \
         timeline. The first is dated 1 Mar 2025 10:00:00 UTC.",
        "Lines dated long after the rest: 1, of which 0 refused. They count at their own time, and are left off the \
         timeline. The first is dated 1 Mar 2027 10:00:00 UTC.",
    ];
    assert_eq!(page.texts(".remarks li"), remarks);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn two_api_keys_are_told_apart() {
    let (page, _folder) = open_report(&[]);
    let keys = page.texts("section:nth-of-type(3) .keys td:first-child");
    assert!(keys.iter().all(|key| key.starts_with("api_key=**** #")) && keys[0] != keys[1], "{keys:?}");
    assert_eq!(keys[..2], keys[2..]);
    assert_eq!(page.evaluate("document.documentElement.outerHTML.includes('sk_')"), false);
}

/// Colours that differ in luminance can be told apart with any kind of colour blindness.
#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn colours_are_distinct_in_light_and_dark() {
    let (page, _folder) = open_report(&[]);
    assert_eq!(page.evaluate("getComputedStyle(document.documentElement).colorScheme"), "light dark");
    for scheme in ["light", "dark"] {
        page.evaluate(&format!("document.documentElement.style.colorScheme = '{scheme}'"));
        let background = luminance(&page, "html", "backgroundColor");
        assert_eq!(background > 0.5, scheme == "light");
        for (element, property) in [("rect", "fill"), (".track div", "backgroundColor"), (".swatch", "backgroundColor")]
        {
            let [passed, refused] =
                ["passed", "refused"].map(|class| luminance(&page, &format!("{element}.{class}"), property));
            assert!(contrast(passed, refused) > 2.4, "{element} in {scheme}");
            assert!(contrast(passed, background).min(contrast(refused, background)) > 3.0, "{element} in {scheme}");
        }
        for text in ["h1", ".note", ".axis", "thead th"] {
            assert!(contrast(luminance(&page, text, "color"), background) > 4.5, "{text} in {scheme}");
        }
    }
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn everything_is_reached_by_keyboard() {
    let (page, _folder) = open_report(&[]);
    let scrolls_on_its_own =
        "[...document.querySelectorAll('body *')].filter(node => /auto|scroll/.test(getComputedStyle(node).overflow))";
    assert_eq!(page.evaluate(scrolls_on_its_own), json!([]));
    let is_listed = || page.evaluate("document.querySelector('details li').checkVisibility()");
    assert_eq!(is_listed(), false);
    page.press(TAB);
    assert_eq!(page.texts(":focus-visible"), ["Rules that counted no request: 1"]);
    page.press(ENTER);
    assert_eq!((is_listed(), page.texts("details li")), (json!(true), vec!["unused".into()]));
}
