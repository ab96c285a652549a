//! How errors and logs tell one buffer from another.

use super::rank_set::RankList;

use serde::{Deserialize, Serialize};

/// A buffer's name, and each rank slot's rank in the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub name: Option<String>,
    /// `None`, or missing, for a rank slot that no rank of the job holds.
    pub job_ranks: Vec<Option<usize>>,
}

impl Label {
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        *self.job_ranks.get(rank)?
    }

    /// The job's number for a rank, if that differs from the buffer's.
    pub fn other_number(&self, rank: usize) -> Option<usize> {
        self.job_rank(rank).filter(|&job_rank| job_rank != rank)
    }

    fn of_name(&self) -> String {
        self.name.as_ref().map(|name| format!(" of {name:?}")).unwrap_or_default()
    }

    /// Such as ` (job rank 3)`, or nothing if the job has no other number for the rank.
    pub fn suffix(&self, rank: usize) -> String {
        self.other_number(rank).map(|other| format!(" (job rank {other})")).unwrap_or_default()
    }

    /// Such as `rank 1`, or `rank 1 of "tensor" (job rank 3)`.
    pub fn rank(&self, rank: usize) -> String {
        format!("rank {rank}{}{}", self.of_name(), self.suffix(rank))
    }

    /// Such as `ranks [0, 1]`, or `ranks [0, 1] of "tensor" (job ranks [2, 3])`.
    pub fn ranks(&self, ranks: &[usize]) -> String {
        let text = format!("ranks {}{}", RankList(ranks), self.of_name());
        if ranks.iter().all(|&rank| self.other_number(rank).is_none()) {
            return text;
        }
        if let Some(all) = ranks.iter().map(|&rank| self.job_rank(rank)).collect::<Option<Vec<_>>>()
        {
            return format!("{text} (job ranks {})", RankList(&all));
        }
        let number = |&rank: &usize| self.job_rank(rank).map_or("-".into(), |it| it.to_string());
        format!("{text} (job ranks [{}])", Vec::from_iter(ranks.iter().map(number)).join(", "))
    }

    /// Begins a text that names no rank, such as `rank 1 of "tensor": `. It is empty if the buffer
    /// has no name and the job has no other number for the rank.
    pub fn prefix(&self, rank: usize) -> String {
        match (&self.name, self.other_number(rank)) {
            (None, None) => String::new(),
            _ => format!("{}: ", self.rank(rank)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_or_another_number_adds_text() {
        let texts = |label: Label| [label.rank(1), label.ranks(&[1, 2]), label.prefix(1)];
        let whole_job = Label { name: None, job_ranks: vec![Some(0), Some(1), None] };
        assert_eq!(texts(whole_job), ["rank 1", "ranks [1, 2]", ""]);
        assert_eq!(
            texts(Label { name: Some("a\n".into()), job_ranks: vec![Some(2), Some(3), None] }),
            [
                r#"rank 1 of "a\n" (job rank 3)"#,
                r#"ranks [1, 2] of "a\n" (job ranks [3, -])"#,
                r#"rank 1 of "a\n" (job rank 3): "#,
            ]
        );
    }
}
