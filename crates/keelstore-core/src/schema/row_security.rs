//! A table's row policies. They are a part of its definition, so every copy of the table has them.

use std::fmt;

use crate::ColumnId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowSecurity {
    pub is_enabled: bool,
    /// Whether the policies also restrict the table's owner.
    pub is_forced: bool,
    pub policies: Vec<Policy>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    /// `None` stands for all of them.
    pub command: Option<Command>,
    pub is_restrictive: bool,
    /// The empty name stands for PUBLIC.
    pub roles: Vec<String>,
    pub using: Option<Condition>,
    pub check: Option<Condition>,
}

/// A policy's expression, with the meanings that its names had when it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// Every table outside `public` has its schema.
    pub text: String,
    pub zone: String,
    /// What the text calls the policy's table.
    pub table_name: String,
    /// The columns that it reads, under the names that it has for them.
    pub inputs: Vec<(String, ColumnId)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Select,
    Insert,
    Update,
    Delete,
}

impl Command {
    pub const ALL: [Self; 4] = [Self::Select, Self::Insert, Self::Update, Self::Delete];
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["SELECT", "INSERT", "UPDATE", "DELETE"][*self as usize])
    }
}

impl Policy {
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.using.iter().chain(&self.check)
    }

    pub fn reads(&self, column: ColumnId) -> bool {
        self.conditions().flat_map(|it| &it.inputs).any(|it| it.1 == column)
    }
}
