/* A model of one partition's failover, for spin. tests/failover/test_model.py checks it.
 *
 * Three servers hold copies. Any of them may at any time take any other for dead, rightly or not,
 * so a freeze and a cut need no model of their own: they are a server that does nothing for a
 * while. A server acts on the map that it last saw, and changes the map only by compare-and-swap.
 * A copy's state is the set of the writes that it has, and an entry in flight is a write that the
 * backup has yet to take.
 *
 * It checks that a server which begins to serve has every write that was ever acknowledged, that
 * so has every copy which the map calls in sync, and that no primary acknowledges a write that a
 * later one lacks. Leases are left out, since they only keep reads fresh.
 *
 * -DNO_FENCE lets a backup take entries from a primary that has been replaced.
 * -DNO_SWAP lets a server write a map that does not follow from the newest.
 */

#define SERVERS 3
#define WRITES 3
#define EPOCHS 7
#define NOBODY SERVERS
#define BIT(n) (1 << (n))

typedef Map {
  byte epoch;
  byte term;
  byte primary;
  /* The backup, the epoch that added it, and whether it is in sync. */
  byte backup;
  byte since;
  bool in_sync
};

Map arbiter;
Map view[SERVERS];

/* The writes in each server's copy, and the `since` of the backup that it has loaded. */
byte has[SERVERS];
byte loaded[SERVERS];
/* The term in which a server serves, or 0, and the highest of a primary that it has heard of. */
byte serving[SERVERS];
byte fence[SERVERS];
/* What a primary knows of its backup: the `since` of the one that holds its answers, and the
 * writes that this has confirmed. */
byte holding[SERVERS];
byte confirmed[SERVERS];

byte written;
byte acknowledged;
/* Of the newest primary that has begun to serve. */
byte newest_term;
byte newest_primary;

inline Copy(to, from) {
  to.epoch = from.epoch; to.term = from.term; to.primary = from.primary;
  to.backup = from.backup; to.since = from.since; to.in_sync = from.in_sync
}

#ifdef NO_SWAP
#define MAY_PROPOSE (arbiter.epoch < EPOCHS)
#else
#define MAY_PROPOSE (arbiter.epoch < EPOCHS && arbiter.epoch == view[me].epoch)
#endif

/* Begins the next map from this server's view. */
inline Propose() {
  next = arbiter.epoch + 1;
  Copy(arbiter, view[me]);
  arbiter.epoch = next;
  next = 0
}

#define LEADS (serving[me] != 0 && view[me].primary == me && serving[me] == view[me].term)
#define BACKUP view[me].backup
#define HAS_BACKUP (LEADS && BACKUP != NOBODY)

#ifdef NO_FENCE
#define BACKUP_LISTENS (loaded[BACKUP] == view[me].since)
#else
#define BACKUP_LISTENS (loaded[BACKUP] == view[me].since && fence[BACKUP] <= serving[me])
#endif

proctype Server(byte me) {
  byte next;
end:
  do
  /* It learns of the newest map, and a primary that is not on it resigns. */
  :: d_step { view[me].epoch != arbiter.epoch ->
       Copy(view[me], arbiter);
       if
       :: view[me].primary != me || view[me].term != serving[me] -> serving[me] = 0
       :: else
       fi;
       if
       :: serving[me] == 0 || view[me].backup == NOBODY || view[me].since != holding[me] ->
            holding[me] = 0; confirmed[me] = 0
       :: else
       fi }

  /* A backup that the map has promoted shuts the old primary out, and serves. */
  :: d_step { view[me].primary == me && fence[me] < view[me].term ->
       fence[me] = view[me].term;
       serving[me] = view[me].term;
       if
       :: serving[me] > newest_term ->
            assert((acknowledged & ~has[me]) == 0);
            newest_term = serving[me]; newest_primary = me
       :: else
       fi }

  /* A primary applies a write. */
  :: d_step { LEADS && written < WRITES -> has[me] = has[me] | BIT(written); written++ }

  /* A new backup loads a copy, and holds the primary's answers from then on. */
  :: d_step { HAS_BACKUP && !view[me].in_sync && holding[me] == 0 &&
              view[BACKUP].backup == BACKUP && view[BACKUP].since == view[me].since &&
              loaded[BACKUP] != view[me].since ->
       has[BACKUP] = has[me];
       loaded[BACKUP] = view[me].since;
       confirmed[me] = has[me] & acknowledged;
       holding[me] = view[me].since }

  /* The backup takes the primary's entries, and later its confirmation arrives. */
  :: d_step { HAS_BACKUP && holding[me] != 0 && BACKUP_LISTENS && (has[me] & ~has[BACKUP]) != 0 ->
#ifdef NO_FENCE
       /* A copy that serves by now has an order of its own, which the entry has no place in. */
       if
       :: serving[BACKUP] != 0 -> confirmed[me] = has[me]
       :: else -> has[BACKUP] = has[BACKUP] | has[me]
       fi
#else
       has[BACKUP] = has[BACKUP] | has[me]
#endif
     }
  :: d_step { HAS_BACKUP && holding[me] != 0 && BACKUP_LISTENS &&
              confirmed[me] != (has[me] & has[BACKUP]) ->
       confirmed[me] = has[me] & has[BACKUP] }

  /* A primary acknowledges what the backup has confirmed, or all if no backup holds its answers. */
  :: d_step { LEADS && ((holding[me] != 0 -> confirmed[me] : has[me]) & ~acknowledged) != 0 ->
       acknowledged = acknowledged | (holding[me] != 0 -> confirmed[me] : has[me]);
       assert((acknowledged & ~has[newest_primary]) == 0) }

  /* The changes of the map. Only the primary brings its backup in sync, or takes it away. */
  :: d_step { MAY_PROPOSE && HAS_BACKUP && !view[me].in_sync && holding[me] != 0 &&
              (has[me] & acknowledged & ~confirmed[me]) == 0 ->
       Propose(); arbiter.in_sync = true }
  :: d_step { MAY_PROPOSE && HAS_BACKUP ->
       Propose(); arbiter.backup = NOBODY; arbiter.since = 0; arbiter.in_sync = false }
  :: d_step { MAY_PROPOSE && view[me].backup == NOBODY && view[me].primary != me ->
       Propose(); arbiter.backup = me; arbiter.since = arbiter.epoch }
  :: d_step { MAY_PROPOSE && view[me].in_sync ->
       Propose();
       arbiter.primary = arbiter.backup; arbiter.term = arbiter.epoch;
       arbiter.backup = NOBODY; arbiter.since = 0; arbiter.in_sync = false }
  od
}

active proctype Watch() {
end:
  atomic { arbiter.in_sync && (acknowledged & ~has[arbiter.backup]) != 0 ->
       assert((acknowledged & ~has[arbiter.backup]) == 0) }
}

/* Server 0 serves, and server 1 is its backup, in sync. */
init {
  byte server;
  atomic {
    arbiter.epoch = 1; arbiter.term = 1; arbiter.backup = 1; arbiter.since = 1;
    arbiter.in_sync = true;
    serving[0] = 1; fence[0] = 1; holding[0] = 1; loaded[1] = 1; newest_term = 1;
    for (server : 0 .. SERVERS - 1) {
      Copy(view[server], arbiter);
      run Server(server)
    }
  }
}
