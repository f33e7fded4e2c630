import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Collections;
import java.util.List;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.BookKeeper.DigestType;
import org.apache.bookkeeper.client.LedgerEntry;
import org.apache.bookkeeper.client.LedgerHandle;
import org.apache.bookkeeper.conf.ClientConfiguration;

/**
 * BookKeeper's own client, as the other side of the ledger tests. Entry n holds "entry n".
 *
 * <p>{@code ZOOKEEPER write COUNT} writes a closed and an open ledger with each digest type. {@code
 * ZOOKEEPER recover ID...} recovers and checks ledgers. Both print "ledger ID ENTRIES" for each.
 */
public final class JavaClient {
  private JavaClient() {}

  public static void main(String[] args) {
    // The client's threads would keep the process alive, so it exits either way.
    try {
      ClientConfiguration configuration = new ClientConfiguration();
      configuration.setMetadataServiceUri("zk+hierarchical://" + args[0] + "/ledgers");
      BookKeeper client = new BookKeeper(configuration);
      for (String argument : List.of(args).subList(2, args.length)) {
        if (args[1].equals("write")) {
          write(client, Long.parseLong(argument));
        } else {
          recover(client, Long.parseLong(argument));
        }
      }
    } catch (Exception failure) {
      failure.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  private static void write(BookKeeper client, long count) throws Exception {
    for (DigestType digest : DigestType.values()) {
      for (boolean closes : List.of(true, false)) {
        LedgerHandle ledger = client.createLedger(3, 2, 2, digest, "secret".getBytes(UTF_8));
        for (long entry = 0; entry < count; entry++) {
          ledger.addEntry(("entry " + entry).getBytes(UTF_8));
        }
        if (closes) {
          ledger.close();
        }
        System.out.println("ledger " + ledger.getId() + " " + count);
      }
    }
  }

  private static void recover(BookKeeper client, long id) throws Exception {
    LedgerHandle ledger = client.openLedger(id, DigestType.CRC32C, new byte[0]);
    long last = ledger.getLastAddConfirmed();
    long length = 0;
    if (last >= 0) {
      for (LedgerEntry entry : Collections.list(ledger.readEntries(0, last))) {
        String text = new String(entry.getEntry(), UTF_8);
        length += text.length();
        if (!text.equals("entry " + entry.getEntryId()) || entry.getLength() != length) {
          throw new IllegalStateException("entry " + entry.getEntryId() + " is " + text);
        }
      }
    }
    if (ledger.getLength() != length) {
      throw new IllegalStateException("the length is " + ledger.getLength() + ", not " + length);
    }
    System.out.println("ledger " + id + " " + (last + 1));
  }
}
