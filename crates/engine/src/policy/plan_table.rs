//! Holds the numbers of a limit for each value of an attribute, such as each plan.

use super::{InvalidRequestReason, ValueTable};
use crate::{
    limit::PlanId,
    request::{AttributeError, AttributeId, RequestAttributes},
};

#[derive(Debug)]
pub struct PlanTable<T> {
    /// This maps each value to the index of its row. It has no default, because `default` is the last row.
    pub(super) row_indices: ValueTable,
    pub(super) rows: Vec<PlanRow<T>>,
}

#[derive(Debug)]
pub struct PlanRow<T> {
    pub id: PlanId,
    /// This is the value as the policy writes it, masked if it is private, or `None` for the table's `default`.
    pub name: Option<Box<str>>,
    pub numbers: T,
}

impl<T> PlanTable<T> {
    pub fn attribute(&self) -> AttributeId {
        self.row_indices.attribute
    }

    pub fn row(&self, id: PlanId) -> Option<&PlanRow<T>> {
        self.rows.iter().find(|row| row.id == id)
    }

    /// Returns the request's row. Values that select different rows are ambiguous, or a client could choose its plan.
    pub fn row_for(&self, attributes: &RequestAttributes<'_>) -> Result<&PlanRow<T>, InvalidRequestReason> {
        let attribute = self.attribute();
        let mut indices = attributes.get(attribute)?.iter().map(|value| self.row_indices.number_for(&value.normalized));
        let first = indices.next();
        if indices.any(|other| Some(other) != first) {
            return Err(AttributeError::Ambiguous(attribute).into());
        }
        let listed = first.flatten().and_then(|index| self.rows.get(usize::try_from(index).ok()?));
        listed.or(self.rows.last().filter(|row| row.name.is_none())).ok_or(match first {
            Some(_) => InvalidRequestReason::Unlisted(attribute),
            None => InvalidRequestReason::MissingAttribute(attribute),
        })
    }
}
