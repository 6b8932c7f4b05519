//! The code paths that a run seldom takes. They are counted, because a search that never reaches a
//! path proves nothing about it.

macro_rules! rare {
    ($($(#[$doc:meta])* $name:ident $(= $line:literal)?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rare {
            $($(#[$doc])* $name,)*
        }

        impl Rare {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Returns the rare path that a message in the engine's log indicates.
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
    // Paths in the simulated world.
    CommitLandedAfterItsTimeout,
    CommitLandedAfterItsCallerDied,
    CheckpointLandedAfterItsCallerDied,
    FileLandedAfterItsCallerDied,
    FileTorn,
    CacheTorn,
    WriteMetAFullDisk,
    PartitionsReordered,
    MessageHeldByAPartition,
    FormatUpgraded,
    NodeWiped,
    NodeLostForGood,
    TwoProcessesShareAName,

    // Paths in the catalog.
    CommitShared,
    EntryShared,
    CommitOfSeveralEntries,
    CommitRepeated,
    CommitOvertakenByItsWriter,
    CommitTimeHeldAgainstTheClock,
    CommitUnproven,
    TablesCommittedTogether,
    KeyRepeated,
    KeyRepeatedAfterASwap,
    ColumnWidened,
    TableRewritten,
    Resharded,
    RowWithoutAKeyDeleted,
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
    StagedDeltaShown,
    ReplicationLostItsSource,
    TableReplacedByACopy,
    OffsetsCarriedOver,
    BackupRestored,

    // Paths in the engine. Those with a string are recognised by that log message.
    CommitSentAgain = "a commit's outcome is unknown; sending it again",
    CheckpointFailed = "a checkpoint failed",
    BlocksFetched = "fetching blocks that the cache lacks",
    BlocksEvicted = "evicting blocks from the cache",
    KeysBecameCold = "keys become cold",
    FrozenShardCaughtUp = "a frozen shard catches up with the others",
    SharedFileKept = "a released file is still another shard's",
    SourceWaitedOutAnOutage = "a source is retrying",
    SourceStoppedAtABadRecord = "a source has failed",
    OrphansSwept = "collecting orphan files",
    ReplicaFellBehindTheLog = "the checkpoints have been replaced; loading them",
    SegmentsCompacted = "compacting segments",
    RowChangedDuringItsFlush = "rows changed while their checkpoint was written",
    ReadWasOvertaken = "a write has read rows that changed",
    LogMovedDuringACheck = "the log moved during a check",
    EventRejectedByTheApplier,
    EventSkippedBeforeItsCommit,
    RowsOutlivedTheRetention,
    UpdateDroppedAsTooOld,
    DeletePurged,
    CheckpointAdopted = "adopting another replica's checkpoint",
    ReplicaDropped = "dropping a replica",
    ReplicasJoinedOthers = "replicas join those that serve",
    ReadStartedAgain = "a read starts again",
    ReplicaAheadOfARead = "a replica is ahead of a read",
    DeltaResumed = "a delta resumes where it stopped",
    DeltaLost = "a delta is no longer available",
    CopiedAfresh = "the whole table is copied again",
    ReplicationWaitedOutAnOutage = "a replication is retrying",

    HistoryExpired = "old history is dropped",
    HistoryGaveWay = "history is dropped, because the disk is short of space",
    MirrorWaitedOutAnOutage = "a mirror is retrying",
    MirrorLostItsSlot = "a mirror has failed",
    MirroredTableCopiedAgain = "a mirrored table is copied again",
    FirstCopyResumed = "a mirror's first copy resumes",
    SinkWaitedOutAnOutage = "a sink is retrying",
    SinkReadThePast = "a sink reads the past",
    SinkRoundSplit = "a sink's round takes several transactions",

    // Paths that clients observe.
    MirroredTablesReadTogether,
    PastRead,
    SinkFenced,
    SinkSentARowBefore,
    SinkLostTrackOfDeletes,
    IcebergRowDeleted,
    WriterTurnedAway,
    EventRefusedItsWrite,
    CutOfSeveralTables,
    OwnWritesRead,
    OwnWritesReadAcrossNodes,
    UpsertRefusedForCapacity,
    UnansweredWriteLanded,
    UnansweredWriteLost,
    FirstAnswerLookedUp,
    ResetRefusedWithoutForce,
    ReadOnANodeThatWoke,
    ReadAcrossNodes,
    StoredRollupRead,
    ViewFailedForARow,
    RefusedForWantOfNodes,
    NodeDrained,
    RefusedAsReadOnly,
    PromotedUnderFaults,
    BackupAddedToAnother,
    VacuumErasedFiles,
    DigestsOfTwoProcessesCompared,
}
