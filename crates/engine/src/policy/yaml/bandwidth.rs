//! Reads a `bandwidth` limit.

use std::num::NonZeroU64;

use super::{node::YamlNode, quantities, tables};
use crate::{
    policy::{AmountUnit, Bandwidth, BandwidthLimit, Diagnostic},
    request::AttributeSchema,
};

const BANDWIDTH_KEYS: &[&str] = &["download", "upload", "after"];

pub fn read_bandwidth(node: &YamlNode, schema: &AttributeSchema) -> Result<BandwidthLimit, Diagnostic> {
    let fields = node.fields("a bandwidth such as `{ download: 50k }`", BANDWIDTH_KEYS)?;
    match (fields.get("download"), fields.get("upload"), fields.entry("after")) {
        (None, _, Some((key, _))) => return Err(key.error("`after` has no effect without `download`", "add one")),
        (None, None, None) => return Err(node.error("this bandwidth has no rate", "add `download` or `upload`")),
        _ => {}
    }
    let numbers = BANDWIDTH_KEYS.iter().filter_map(|key| fields.get(key));
    let (rates, plans) = tables::read_by_plan(numbers, schema, |plan| {
        let rate = |key| Ok::<_, Diagnostic>(fields.read(key, |node| read_rate(plan.number(node)?))?.flatten());
        let after = fields.read("after", |node| quantities::read_amount(plan.number(node)?, AmountUnit::Bytes))?;
        Ok(Bandwidth {
            download_bytes_per_second: rate("download")?,
            upload_bytes_per_second: rate("upload")?,
            unthrottled_bytes: after.unwrap_or(0),
        })
    })?;
    Ok(plans.map_or(BandwidthLimit::ForAll(rates), BandwidthLimit::ByPlan))
}

fn read_rate(node: &YamlNode) -> Result<Option<NonZeroU64>, Diagnostic> {
    if quantities::is_unlimited(node.trimmed_text("a rate such as `50k`")?) {
        return Ok(None);
    }
    let rate = NonZeroU64::new(quantities::read_bytes_per_second(node)?);
    rate.map(Some).ok_or_else(|| node.error("at this rate nothing would arrive", "for no limit, leave it out"))
}
