import java.time.Duration;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.bookkeeper.client.BKException;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.BookKeeper.DigestType;
import org.apache.bookkeeper.client.LedgerHandle;
import org.apache.bookkeeper.conf.ClientConfiguration;

/**
 * {@code ZOOKEEPER COUNT} adds COUNT entries of 1 KiB at 3/3/2 with BookKeeper's own client, on its
 * v2 wire and unthrottled. It prints "figures ADDS_A_SECOND MICROSECONDS_OF_CPU_EACH" for a second
 * pass, so that compiling does not count.
 */
public final class JavaAdds {
  private static final int UNDER_WAY = 2000;

  private JavaAdds() {}

  public static void main(String[] args) {
    // The client's threads would keep the process alive, so it exits either way.
    try {
      ClientConfiguration configuration = new ClientConfiguration();
      configuration.setMetadataServiceUri("zk+hierarchical://" + args[0] + "/ledgers");
      configuration.setThrottleValue(0).setUseV2WireProtocol(true).setAddEntryTimeout(60);
      BookKeeper client = new BookKeeper(configuration);
      int count = Integer.parseInt(args[1]);
      measure(client, count);
      System.out.println("figures " + measure(client, count));
    } catch (Exception failure) {
      failure.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  private static String measure(BookKeeper client, int count) throws Exception {
    LedgerHandle ledger = client.createLedger(3, 3, 2, DigestType.CRC32C, new byte[0]);
    Semaphore room = new Semaphore(UNDER_WAY);
    AtomicInteger failures = new AtomicInteger();
    byte[] entry = new byte[1024];
    Duration cpuBefore = cpu();
    long start = System.nanoTime();
    for (int index = 0; index < count; index++) {
      room.acquire();
      ledger.asyncAddEntry(
          entry,
          (code, handle, id, context) -> {
            failures.addAndGet(code == BKException.Code.OK ? 0 : 1);
            room.release();
          },
          null);
    }
    room.acquire(UNDER_WAY);
    double seconds = (System.nanoTime() - start) / 1e9;
    double micros = cpu().minus(cpuBefore).toNanos() / 1e3;
    if (failures.get() > 0) {
      throw new IllegalStateException(failures.get() + " adds have failed");
    }
    ledger.close();
    return count / seconds + " " + micros / count;
  }

  private static Duration cpu() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow();
  }
}
