//! The paths that a run seldom takes. A search that never reaches one proves nothing about it.

macro_rules! rare {
    ($($(#[$doc:meta])* $name:ident $(= $line:literal)?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rare {
            $($(#[$doc])* $name,)*
        }

        impl Rare {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The path that a line of the engine's log stands for.
            pub(crate) fn logged_as(message: &str) -> Option<Self> {
                match message {
                    $($($line => Some(Self::$name),)?)*
                    _ => None,
                }
            }
        }
    };
}

rare! {
    // In the world.
    CommitLandedAfterItsTimeout,
    CommitLandedAfterItsCallerDied,
    CheckpointLandedAfterItsCallerDied,
    FileLandedAfterItsCallerDied,
    FileTorn,
    CacheTorn,
    WriteMetAFullDisk,
    PartitionsReordered,
    MessageHeldByAPartition,
    NodeWiped,
    NodeLostForGood,
    TwoProcessesShareAName,

    // In the catalog.
    CommitShared,
    EntryShared,
    CommitOfSeveralEntries,
    CommitRepeated,
    CommitOvertakenByItsWriter,
    CommitTimeHeldAgainstTheClock,
    KeyRepeated,
    SourceFenced,
    StalledWriteRefused,
    StalledCheckpointRefused,
    CheckpointLostItsRace,
    CheckpointBehindTheLog,
    Truncated,
    DeletesExpired,
    TableDropped,
    TablesSwapped,
    WriteOutdated,
    TableAlteredDuringItsFlush,
    SourceReset,
    SourceDropped,
    FileReadInPart,
    StagedRoundShown,
    ReplicationLostItsSource,
    TableReplacedByACopy,
    OffsetsCarriedOver,
    BackupRestored,

    // In the engine.
    CommitSentAgain = "a commit's outcome is unknown; sending it again",
    CheckpointFailed = "a checkpoint failed",
    CacheRebuilt = "rebuilding a segment's cached copy",
    SourceWaitedOutAnOutage = "a source is retrying",
    SourceStoppedAtABadRecord = "a source has failed",
    OrphansSwept = "collecting orphan files",
    ReplicaFellBehindTheLog = "the checkpoints have been replaced; loading them",
    SegmentsCompacted = "compacting segments",
    RowChangedDuringItsFlush = "rows changed while their checkpoint was written",
    EventRejectedByTheFold,
    RowsOutlivedTheRetention,
    UpdateDroppedAsTooOld,
    DeletePurged,
    CheckpointAdopted = "adopting another replica's checkpoint",
    ReplicaDropped = "dropping a replica",
    ReplicasJoinedOthers = "replicas join those that serve",
    ReadStartedAgain = "a read starts again",
    ReplicaAheadOfARead = "a replica is ahead of a read",
    RoundResumed = "a round goes on where it stopped",
    RoundLost = "a round is no longer to be had",
    CopiedAfresh = "the whole table is copied again",
    ReplicationWaitedOutAnOutage = "a replication is retrying",

    // As clients see it.
    WriterTurnedAway,
    UpsertRefusedForRoom,
    UnansweredWriteLanded,
    UnansweredWriteLost,
    FirstAnswerLookedUp,
    ResetRefusedWithoutForce,
    ReadOnANodeThatWoke,
    ReadAcrossNodes,
    RefusedForWantOfNodes,
    NodeDrained,
    RefusedAsReadOnly,
    PromotedUnderFaults,
    BackupAddedToAnother,
    VacuumErasedFiles,
    DigestsOfTwoProcessesCompared,
}
